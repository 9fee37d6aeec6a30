#include "dynamo/host.h"

#include <algorithm>
#include <string_view>

#include "base/cpython.h"
#include "tensor/thread_state.h"

namespace tripguard {

Flag::Flag(Ref owner, Ref name) : owner_(std::move(owner)) {
  for (const PyTypeObject* type = Py_TYPE(owner_.get()); type != nullptr; type = type->tp_base) {
    is_for_threads_ |= std::string_view(type->tp_name) == "_thread._local";
  }
  if (!PyUnicode_CheckExact(name.get())) raise(PyExc_TypeError, "expected the name of a variable");
  PyObject* interned = name.release();
  PyUnicode_InternInPlace(&interned);
  name_ = Ref::steal(interned);
}

PyObject* Flag::value() const {
  if (PyDict_CheckExact(owner_.get())) return lookup_.find(owner_.get(), name_.get());
  // Asking a threading.local for an absent attribute would cost an exception.
  const uint64_t thread = is_for_threads_ ? PyThreadState_Get()->id : next_serial();
  while (thread_ != thread) {  // freeing the old dict can let another thread in
    Ref variables = Ref::checked(PyObject_GetAttr(owner_.get(), TRIPGUARD_NAME("__dict__")));
    thread_ = thread;
    variables_ = std::move(variables);
  }
  return lookup_.find(variables_.get(), name_.get());
}

bool Flag::is_set() const {
  PyObject* value = this->value();
  if (value == nullptr || value == Py_None || value == Py_False) return false;
  if (PyDict_Check(value)) return PyDict_GET_SIZE(value) != 0;
  return !PyLong_CheckExact(value) || PyObject_IsTrue(value) != 0;
}

bool any_set(const std::vector<Flag>& flags) { return std::ranges::any_of(flags, &Flag::is_set); }

bool Host::stance_is_default() const {
  PyObject* now = stance.value();
  if (now == nullptr) return false;
  if (now == default_stance.get()) return true;  // a stance is replaced, never changed
  Ref held = Ref::borrow(now);
  const auto field = [&](PyObject* name) { return Ref::checked(PyObject_GetAttr(now, name)); };
  // An equal string that is not the interned one only takes the slow way.
  const bool is_default = field(TRIPGUARD_NAME("stance")).get() == TRIPGUARD_NAME("default") &&
                          field(TRIPGUARD_NAME("backend")).get() == Py_None &&
                          field(TRIPGUARD_NAME("skip_guard_eval_unsafe")).get() == Py_False;
  if (is_default) default_stance = std::move(held);
  return is_default;
}

bool Host::is_profiling() const { return thread_state::has_profiler_callbacks() || any_set(profiling); }

bool Host::is_tracing() const {
  return has_debugger || PyThreadState_Get()->tracing != 0 || thread_state::is_jit_tracing() ||
         any_set(tracing);
}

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

namespace {

auto find_kept_error() {
  auto& errors = host().kept_errors;
  if (errors.empty()) return errors.end();
  return std::ranges::find(errors, cpython::current_stack(), &std::pair<const void*, Ref>::first);
}

}  // namespace

void keep_error() { host().kept_errors.emplace_back(cpython::current_stack(), cpython::take_error()); }

bool has_kept_error() { return find_kept_error() != host().kept_errors.end(); }

Ref take_kept_error() {
  const auto found = find_kept_error();
  if (found == host().kept_errors.end()) return {};
  Ref error = std::move(found->second);
  host().kept_errors.erase(found);
  return error;
}

void raise_kept_error() {
  if (Ref error = take_kept_error()) {
    cpython::restore_error(std::move(error));
    throw PythonError();
  }
}

void run_deferred() {
  if (host().deferred && host().checks_running == 0) invoke(std::exchange(host().deferred, {}));
}

Setting::~Setting() { call_finally(setter_.get(), prior_.get()); }

CompilerOff::~CompilerOff() {
  if (prior_.get() != Py_None) call_finally(host().set_eval_frame.get(), prior_.get());
}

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
