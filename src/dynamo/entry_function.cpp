#include "dynamo/entry_function.h"

namespace tripguard {
namespace {

// What a function takes from the user's.
constexpr std::array kBorrowed = {&PyFunctionObject::func_globals, &PyFunctionObject::func_builtins,
                                  &PyFunctionObject::func_closure, &PyFunctionObject::func_defaults,
                                  &PyFunctionObject::func_kwdefaults};

PyFunctionObject& fields_of(PyObject* function) { return *reinterpret_cast<PyFunctionObject*>(function); }

}  // namespace

EntryFunction::EntryFunction(Rc<FrameEntry> entry, PyObject* original, PyObject* self)
    : entry_(std::move(entry)), function_(entry_->take_spare_function()) {
  const Ref code = entry_->code;
  if (!code) {  // Python has run since the lookup, and has dropped the entry
    function_ = Ref::borrow(original);
  } else {
    if (!function_) function_ = Ref::checked(PyFunction_New(code.get(), PyFunction_GET_GLOBALS(original)));
    for (const auto field : kBorrowed) {
      Py_XSETREF(fields_of(function_.get()).*field, Py_XNewRef(fields_of(original).*field));
    }
  }
  if (self != nullptr) method_ = Ref::checked(PyMethod_New(function_.get(), self));
}

EntryFunction::~EntryFunction() {
  method_ = {};
  // A traceback may still hold it.
  if (!function_ || Py_REFCNT(function_.get()) != 1 || !entry_->wants_spare_function()) return;
  // What is taken out dies last, since that can run Python.
  std::array<Ref, kBorrowed.size()> taken;
  for (size_t i = 0; i < taken.size(); ++i) {
    taken.at(i) = Ref::steal(std::exchange(fields_of(function_.get()).*kBorrowed.at(i), nullptr));
  }
  entry_->keep_spare_function(std::move(function_));
}

}  // namespace tripguard
