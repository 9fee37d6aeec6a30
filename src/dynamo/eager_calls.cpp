#include "dynamo/eager_calls.h"

#include <algorithm>
#include <vector>

#include "base/cpython.h"
#include "base/in_progress.h"
#include "dynamo/host.h"
#include "source/scope.h"

namespace tripguard {

struct EagerCalls {
  std::optional<FrameHooks> hooks;
  _PyFrameEvalFunction dynamos_evaluator = nullptr;
  bool has_other_evaluator = false;  // another tool has the place that ours would take
  Py_ssize_t slot = -1;              // of each code object's counts, among its extra data
  size_t counts = 0;
  // Calls in progress, in all threads, inside which Dynamo may be turned off and on again.
  size_t watchers = 0;
  std::pair<const void*, PyObject*> left_out;  // a stack and a code object
};

namespace {

using Counts = std::vector<Rc<EagerCount>>;

EagerCalls& self() { return *state.eager_calls; }

_PyFrameEvalFunction installed() { return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()); }
void install(_PyFrameEvalFunction evaluator) {
  _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), evaluator);
}

Counts* counts_of(PyObject* code) { return static_cast<Counts*>(cpython::code_extra(code, self().slot)); }

// Null unless this thread is inside a compiled call, and one of the counts is for its region.
EagerCount* count_for_this_call(const FrameHooks& hooks, const Counts& counts) {
  const bool is_listening = invoke(hooks.get_callback).get() != Py_None;
  for (const Rc<EagerCount>& count : counts) {
    if (!is_listening && !(count->skips_callees && InProgress<Wrapper*>::innermost())) continue;
    if (!count->region || *count->region == PyLong_AsLong(invoke(hooks.get_region).get())) return count.get();
  }
  return nullptr;
}

// Gives what is to be kept until the call ends.
Ref note_call(_PyInterpreterFrame* frame, PyObject* code, const Counts& counts) {
  const std::optional<FrameHooks>& hooks = self().hooks;
  if (self().left_out.second == code && self().left_out.first == cpython::current_stack()) {
    self().left_out = {};
    return {};
  }
  EagerCount* count = hooks ? count_for_this_call(*hooks, counts) : nullptr;
  if (count == nullptr) return {};
  if (count->period == 0 || ++count->since_listened < count->period || !count->listener) {
    ++count->calls;
    return {};
  }
  count->since_listened = 0;
  const Ref listener = count->listener;
  const Ref setter = hooks->set_callback;
  const Setting compiler_off(setter, Py_None);
  PyObject* function = cpython::function_of(frame);
  const std::vector<PyObject*> parameters = cpython::parameters_of(frame);
  Scope scope(function, reinterpret_cast<PyCodeObject*>(code), parameters);
  Ref kept = Ref::checked(
      PyObject_CallFunctionObjArgs(listener.get(), code, scope.locals(), scope.globals(), nullptr));
  eager_calls::watch();
  return kept;
}

PyObject* evaluate(PyThreadState* thread, _PyInterpreterFrame* frame, int is_throwing);

// While Dynamo is off, any evaluator but CPython's own would only slow each call of a Python function.
PyObject* evaluate_without_dynamo(PyThreadState* thread, _PyInterpreterFrame* frame, int is_throwing) {
  install(_PyEval_EvalFrameDefault);
  PyObject* result = _PyEval_EvalFrameDefault(thread, frame, is_throwing);
  if (self().watchers != 0 && installed() == _PyEval_EvalFrameDefault) install(evaluate);
  return result;
}

PyObject* evaluate(PyThreadState* thread, _PyInterpreterFrame* frame, int is_throwing) {
  if (_PyInterpreterState_GetEvalFrameFunc(thread->interp) == evaluate) {
    return evaluate_without_dynamo(thread, frame, is_throwing);
  }
  EagerCalls& all = self();
  PyObject* code = cpython::code_of(frame);
  Ref kept;
  if (const Counts* counts = counts_of(code); counts != nullptr && is_throwing == 0) {
    bool is_refused = true;
    kept = Ref::steal(guarded([&] {
      Ref result = note_call(frame, code, *counts);
      is_refused = false;
      return result;
    }));
    is_throwing = static_cast<int>(is_refused);  // CPython raises the error in the frame, and pops that
  }
  ++all.watchers;
  PyObject* result = _PyEval_EvalFrameDefault(thread, frame, is_throwing);
  --all.watchers;
  return result;
}

}  // namespace

namespace eager_calls {

void connect(std::optional<FrameHooks> hooks) {
  if (self().slot < 0) {
    self().slot = cpython::new_code_extra([](void* counts) { delete static_cast<Counts*>(counts); });
  }
  if (hooks) {
    const Setting compiler_off(hooks->set_callback, Py_None);
    const Setting compiler_on(hooks->set_callback, Py_False);
    self().dynamos_evaluator = installed();
  }
  std::swap(self().hooks, hooks);
}

void start(PyObject* code, const Rc<EagerCount>& count) {
  if (self().slot < 0 || count->is_counting) raise(PyExc_ValueError, "this count cannot start");
  if (counts_of(code) == nullptr) cpython::set_code_extra(code, self().slot, new Counts());
  counts_of(code)->push_back(count);
  count->is_counting = true;
  ++self().counts;
  watch();
}

void stop(PyObject* code, EagerCount& count) {
  if (!std::exchange(count.is_counting, false)) return;
  --self().counts;
  const Ref listener = std::move(count.listener);
  if (Counts* counts = PyCode_Check(code) ? counts_of(code) : nullptr) {
    std::erase_if(*counts, [&](const Rc<EagerCount>& it) { return it.get() == &count; });
  }
}

void leave_out_next(PyObject* code) { self().left_out = {cpython::current_stack(), code}; }

void watch() {
  EagerCalls& all = self();
  if (all.counts == 0 || !all.hooks) return;
  if (installed() != all.dynamos_evaluator) {
    all.has_other_evaluator = installed() != _PyEval_EvalFrameDefault && installed() != evaluate;
    if (!all.has_other_evaluator) install(evaluate);
  } else if (!all.has_other_evaluator) {
    // Dynamo is on, for this thread or another. It looks at the evaluator again whenever a thread turns it
    // on.
    const Setting compiler_off(all.hooks->set_callback, Py_None);
    install(evaluate);
    const Setting compiler_on(all.hooks->set_callback, Py_False);
    if (installed() == evaluate) install(all.dynamos_evaluator);  // this PyTorch did not look
  }
}

Watching::Watching() {
  watch();
  ++self().watchers;
}

Watching::~Watching() {
  if (--self().watchers == 0 && self().hooks && installed() == evaluate) install(_PyEval_EvalFrameDefault);
}

}  // namespace eager_calls

Ref WatchingCallbacks::call(Call call) const {
  Ref callback = call.forward(original.get());
  if (callback && callback.get() != Py_None) eager_calls::watch();
  return callback;
}

}  // namespace tripguard
