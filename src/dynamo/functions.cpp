#include "dynamo/functions.h"

#include "base/cpython.h"
#include "base/in_progress.h"
#include "dynamo/wrapper.h"

namespace tripguard {
namespace {

PyObject* call_resume(PyObject* function, PyObject* const* arguments, size_t count,
                      PyObject* names) noexcept {
  return guarded([&] {
    if (Wrapper* wrapper = InProgress<Wrapper*>::innermost().value_or(nullptr)) {
      if (auto result = wrapper->call_inside(function, {arguments, count, names})) return std::move(*result);
    }
    return Ref::steal(state.function_vectorcall(function, arguments, count, names));
  });
}

PyObject* call_behind(PyObject* function, PyObject* const* arguments, size_t count,
                      PyObject* names) noexcept {
  const Ref callee = Ref::borrow(PyCell_GET(PyTuple_GET_ITEM(PyFunction_GET_CLOSURE(function), 0)));
  if (!callee) return state.function_vectorcall(function, arguments, count, names);
  return PyObject_Vectorcall(callee.get(), arguments, count, names);
}

}  // namespace

void skip_trampoline(PyObject* function) {
  PyObject* closure = PyFunction_Check(function) ? PyFunction_GET_CLOSURE(function) : nullptr;
  if (closure == nullptr || PyTuple_GET_SIZE(closure) != 1) raise(PyExc_TypeError, "expected a trampoline");
  cpython::set_vectorcall(function, call_behind);
}

void use_direct_lookup(PyObject* function) {
  if (!PyFunction_Check(function)) raise(PyExc_TypeError, "expected a function");
  if (reinterpret_cast<PyFunctionObject*>(function)->vectorcall == state.function_vectorcall) {
    cpython::set_vectorcall(function, call_resume);
  }
}

Ref ResumeFactory::call(Call call) const {
  const auto arguments = call.positional();
  if (arguments.size() != 1 || !PyTuple_CheckExact(arguments[0]) ||
      PyTuple_GET_SIZE(arguments[0]) != reinterpret_cast<PyCodeObject*>(code.get())->co_nfreevars) {
    raise(PyExc_TypeError, "expected the cells of the closure");
  }
  Ref made = Ref::checked(PyFunction_New(code.get(), globals.get()));
  auto* function = reinterpret_cast<PyFunctionObject*>(made.get());
  function->func_closure = Py_NewRef(arguments[0]);
  Py_SETREF(function->func_name, Py_NewRef(name.get()));
  use_direct_lookup(made.get());
  return made;
}

}  // namespace tripguard
