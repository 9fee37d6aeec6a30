#include "base/cpython.h"

#include <array>

namespace tripguard::cpython {
namespace {

// The head of PyDictKeysObject.
struct DictKeys {
  Py_ssize_t owners;
  uint8_t log2_size;
  uint8_t log2_index_bytes;
  uint8_t kind;  // 0 if a key can be of any type
  uint32_t version;
  Py_ssize_t usable;
  Py_ssize_t entries;  // deleted ones included
};

const DictKeys& keys_of(PyObject* dict) {
  return *reinterpret_cast<const DictKeys*>(reinterpret_cast<PyDictObject*>(dict)->ma_keys);
}

std::array<getattrofunc, 2> getattr_slots{};
getter subtype_dict_getter = nullptr;

constexpr const char* kProbes = R"(
from collections import OrderedDict
class Hooked:
    def __getattr__(self, name): ...
class Intercepted:
    def __getattribute__(self, name): ...
Intercepted().anything
getter = vars(Hooked)["__dict__"]
texts, mixed, ordered = {"a": 1, "b": 2}, {"a": 1, 2: 2, 3: 3}, OrderedDict(a=1, b=2)
del mixed[2]
ordered.move_to_end("a")
items = (1, 2, 3)
iterator = iter(items)
next(iterator)
)";

}  // namespace

void initialise() {
#ifndef Py_GIL_DISABLED
  const Ref scope = Ref::checked(Py_BuildValue("{ss}", "__name__", "tripguard._core"));
  Ref::checked(PyRun_String(kProbes, Py_file_input, scope.get(), scope.get()));
  const auto probe = [&](const char* name) { return PyDict_GetItemString(scope.get(), name); };
  getattr_slots = {as_type(probe("Hooked"))->tp_getattro, as_type(probe("Intercepted"))->tp_getattro};
  subtype_dict_getter = reinterpret_cast<PyGetSetDescrObject*>(probe("getter"))->d_getset->get;

  const auto* ordered = reinterpret_cast<OrderedDict*>(probe("ordered"));
  const auto* iterator = reinterpret_cast<TupleIterator*>(probe("iterator"));
  const size_t state = ordered->state;
  Ref::checked(PyObject_CallMethod(probe("ordered"), "move_to_end", "s", "b"));
  if (has_only_text_keys(probe("texts")) && !has_only_text_keys(probe("mixed")) &&
      keys_of(probe("mixed")).entries == 3 && ordered->state > state && ordered->state < state + 4 &&
      ordered->first->next == ordered->last && iterator->index == 1 && iterator->tuple == probe("items")) {
    return;
  }
#endif
  raise(PyExc_ImportError, "Tripguard does not know the object layouts of this build of Python");
}

bool assign_version_tag(PyTypeObject* type) {
  // A custom mro() can name classes that are not bases, and their changes do not reach the tag.
  PyObject* mro = TRIPGUARD_NAME("mro");
  if (_PyType_Lookup(Py_TYPE(type), mro) != _PyType_Lookup(&PyType_Type, mro)) return false;
#if PY_VERSION_HEX >= 0x030C0000
  return PyUnstable_Type_AssignVersionTag(type) != 0 && type->tp_version_tag != 0;
#else
  _PyType_Lookup(type, mro);
  return PyType_HasFeature(type, Py_TPFLAGS_VALID_VERSION_TAG) != 0 && type->tp_version_tag != 0;
#endif
}

bool has_only_text_keys(PyObject* dict) { return keys_of(dict).kind != 0; }

bool dict_item_at(PyObject* dict, Py_ssize_t index, PyObject** key, PyObject** value) {
  const auto* object = reinterpret_cast<PyDictObject*>(dict);
  if (index < 0 || index >= object->ma_used) return false;
  // With no deleted entry, an index is its own cursor.
  const bool dense = object->ma_values != nullptr || keys_of(dict).entries == object->ma_used;
  Py_ssize_t cursor = dense ? index : 0;
  for (Py_ssize_t skipped = cursor; skipped < index; ++skipped) PyDict_Next(dict, &cursor, key, value);
  return PyDict_Next(dict, &cursor, key, value) != 0;
}

Ref take_error() {
#if PY_VERSION_HEX >= 0x030C0000
  return Ref::steal(PyErr_GetRaisedException());
#else
  PyObject* type = nullptr;
  PyObject* value = nullptr;
  PyObject* traceback = nullptr;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  if (traceback != nullptr) PyException_SetTraceback(value, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  return Ref::steal(value);
#endif
}

void restore_error(Ref error) {
  PyObject* value = error.release();
#if PY_VERSION_HEX >= 0x030C0000
  PyErr_SetRaisedException(value);
#else
  PyErr_Restore(Py_NewRef(Py_TYPE(value)), value, PyException_GetTraceback(value));
#endif
}

bool dispatches_getattr(PyTypeObject* type) {
  return type->tp_getattro == getattr_slots[0] || type->tp_getattro == getattr_slots[1];
}

bool gets_instance_dict(getter get) { return get == subtype_dict_getter || get == PyObject_GenericGetDict; }

}  // namespace tripguard::cpython
