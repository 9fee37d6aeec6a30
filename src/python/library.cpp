// What the library's cache calls.
#include "dispatch/memo.h"
#include "python/bindings.h"

namespace tripguard {

void bind_library(nb::module_& module) {
  module.def("entry_address", [](const Rc<Entry>& entry) { return address_of(entry.get()); });
  module.def("memo_lookup", [](const Rc<Cache>& cache, const nb::dict& values) {
    return to_python(Native<MemoLookup>::make(MemoLookup{{cache, to_ref(values)}}));
  });
  module.def("memo_call", [](const Rc<Cache>& cache, const nb::dict& values, nb::handle function,
                             const nb::callable& miss) {
    if (!PyFunction_Check(function.ptr())) raise(PyExc_TypeError, "expected a Python function");
    return to_python(
        Native<MemoCall>::make(MemoCall{{cache, to_ref(values)}, to_ref(function), to_ref(miss)}));
  });
}

}  // namespace tripguard
