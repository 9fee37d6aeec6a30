// What the binding files share. Nothing on the per-call path goes through them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "base/ref.h"
#include "base/shared.h"

namespace tripguard {

namespace nb = nanobind;

inline Ref to_ref(nb::handle object) { return object.is_none() ? Ref() : Ref::borrow(object.ptr()); }
inline nb::object to_python(Ref object) { return object ? nb::steal(object.release()) : nb::none(); }

// Two Python objects are equal if they stand for one engine object.
template <typename T>
nb::class_<Rc<T>> bind_shared(nb::module_& module, const char* name) {
  return nb::class_<Rc<T>>(module, name)
      .def("__hash__", [](const Rc<T>& self) { return address_of(self.get()) >> 4U; })
      .def("__eq__", [](const Rc<T>& self, const Rc<T>& other) { return self == other; }, nb::is_operator());
}

void bind_trees(nb::module_& module);
void bind_dynamo(nb::module_& module);
void bind_frames(nb::module_& module);
void bind_plans(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_reports(nb::module_& module);
void bind_cache(nb::module_& module);
void bind_captures(nb::module_& module);

}  // namespace tripguard
