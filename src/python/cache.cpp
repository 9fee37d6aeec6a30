// Entries and caches.
#include "cache/memo.h"
#include "python/bindings.h"

namespace tripguard {
namespace {

bool passes(Entry& entry, Check& check) {
  Prefilter prefilter(check.scope());
  const bool verdict = entry.passes(check, prefilter);
  count(check);
  return verdict;
}

void bind_entry(nb::module_& module) {
  using Held = Rc<Entry>;
  bind_shared<Entry>(module, "Entry")
      .def("__init__", [](Held* self, const Rc<const Tree>& tree) { new (self) Held(make<Entry>(tree)); })
      .def("check",
           [](const Held& self, const nb::dict& locals) {
             Scope scope(locals.ptr());
             Check check(scope);
             return passes(*self, check);
           })
      .def("fails",  // not counted, since it is part of another entry's check
           [](const Held& self, const nb::dict& locals) {
             Scope scope(locals.ptr());
             Check check(scope);
             Prefilter prefilter(scope);
             return !self->passes(check, prefilter);
           })
      .def("outputs",
           [](const Held& self, const nb::dict& locals) -> nb::object {
             Scope scope(locals.ptr());
             Check check(scope);
             if (!passes(*self, check)) return nb::none();
             nb::list values;
             for (Ref& value : check.raw_outputs()) values.append(to_python(std::move(value)));
             return values;
           })
      .def_prop_ro("has_passed", [](const Held& self) { return self->has_passed; })
      .def("retire", [](const Held& self) { self->retire(); })
      .def("set_oracle", [](const Held& self, const nb::callable& oracle) { self->oracle = to_ref(oracle); })
      .def_prop_ro(
          "tree", [](const Held& self) { return self->tree() ? std::optional(self->tree()) : std::nullopt; });

  bind_shared<Cache>(module, "Cache")
      .def("__init__", [](Rc<Cache>* self) { new (self) Rc<Cache>(make<Cache>()); })
      .def("add", [](const Rc<Cache>& self, const Held& entry) { self->add(entry); })
      .def_prop_ro("entries", [](const Rc<Cache>& self) { return self->entries(); })
      .def("find", [](const Rc<Cache>& self, const nb::dict& locals) -> std::optional<Held> {
        Scope scope(locals.ptr());
        Check check(scope);
        Held entry = self->find(check);
        count(check);
        if (!entry) return std::nullopt;
        self->promote(*entry);
        return entry;
      });
}

}  // namespace

void bind_cache(nb::module_& module) {
  state.verification_error =
      Ref::checked(
          PyErr_NewExceptionWithDoc("tripguard.VerificationError",
                                    "Two evaluations of the same guards disagree: a bug in Tripguard.",
                                    PyExc_RuntimeError, nullptr))
          .release();
  module.attr("VerificationError") = nb::borrow(state.verification_error);
  bind_entry(module);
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
