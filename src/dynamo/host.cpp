#include "dynamo/host.h"

#include <algorithm>

#include "base/cpython.h"
#include "tensor/thread_state.h"

namespace tripguard {

bool Flag::is_set() const {
  // Asking a threading.local for an absent attribute would cost an exception.
  const Ref variables = PyDict_CheckExact(owner.get())
                            ? owner
                            : Ref::checked(PyObject_GetAttr(owner.get(), TRIPGUARD_NAME("__dict__")));
  PyObject* value = PyDict_GetItemWithError(variables.get(), name.get());
  if (value == nullptr || value == Py_None || value == Py_False) return false;
  if (PyDict_Check(value)) return PyDict_GET_SIZE(value) != 0;
  return !PyLong_CheckExact(value) || PyObject_IsTrue(value) != 0;
}

bool any_set(const std::vector<Flag>& flags) { return std::ranges::any_of(flags, &Flag::is_set); }

bool Host::stance_is_default() const {
  const Ref stance =
      Ref::borrow(PyDict_GetItemWithError(namespace_of_wrappers.get(), TRIPGUARD_NAME("_stance")));
  if (!stance) return false;
  const auto field = [&](PyObject* name) { return Ref::checked(PyObject_GetAttr(stance.get(), name)); };
  // An equal string that is not the interned one only takes the slow way.
  return field(TRIPGUARD_NAME("stance")).get() == TRIPGUARD_NAME("default") &&
         field(TRIPGUARD_NAME("backend")).get() == Py_None &&
         field(TRIPGUARD_NAME("skip_guard_eval_unsafe")).get() == Py_False;
}

bool Host::is_profiling() const { return thread_state::has_profiler_callbacks() || any_set(profiling); }

void catch_up(ThreadState& thread) {
  const uint64_t connection = host().connection;
  if (connection != 0) thread_state::set_modes_visible(invoke(host().modes_visible).get() == Py_True);
  thread.connection = connection;
}

PyObject* call_stock_check(PyObject* check, PyObject* locals) {
  const int prior = thread_state::disable_torch_function();
  thread_state::restore_torch_function(prior);
  PyObject* result = PyObject_CallOneArg(check, locals);
  thread_state::restore_torch_function(prior);
  return result;
}

void keep_error() { Py_XSETREF(this_thread().pending_error, cpython::take_error().release()); }

void raise_kept_error() {
  PyObject* error = std::exchange(this_thread().pending_error, nullptr);
  if (error == nullptr) return;
  cpython::restore_error(Ref::steal(error));
  throw PythonError();
}

void run_deferred() {
  if (host().deferred && host().checks_running == 0) invoke(std::exchange(host().deferred, {}));
}

Setting::~Setting() { call_finally(setter_.get(), prior_.get()); }

bool call_finally(PyObject* function, PyObject* argument) noexcept {
  Ref raised = PyErr_Occurred() != nullptr ? cpython::take_error() : Ref();
  const Ref result = Ref::steal(argument == nullptr ? PyObject_CallNoArgs(function)
                                                    : PyObject_CallOneArg(function, argument));
  if (raised && !result) {
    Ref later = cpython::take_error();
    PyException_SetContext(later.get(), raised.release());
    raised = std::move(later);
  }
  if (raised) cpython::restore_error(std::move(raised));
  return static_cast<bool>(result);
}

}  // namespace tripguard
