// From CPython 3.15, `lazy import` leaves the import to the first read of the name.
#pragma once

#include <Python.h>

#if PY_VERSION_HEX >= 0x030F0000
extern "C" PyTypeObject PyLazyImport_Type;  // exported, but declared only in an internal header
#endif

namespace tripguard::cpython {

// If so, a module may give a submodule that its dict lacks, after a statement that wrote to none of its
// dicts.
inline constexpr bool kHasLazyImports = PY_VERSION_HEX >= 0x030F0000;

// True for the placeholder that a namespace holds until then. The read gives another object.
inline bool is_lazy_import([[maybe_unused]] PyObject* object) {
#if PY_VERSION_HEX >= 0x030F0000
  return Py_IS_TYPE(object, &PyLazyImport_Type);
#else
  return false;
#endif
}

}  // namespace tripguard::cpython
