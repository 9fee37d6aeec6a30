#include "dynamo/evaluator.h"

#include "base/in_progress.h"
#include "dynamo/eager_calls.h"
#include "dynamo/frame_watch.h"
#include "dynamo/host.h"

namespace tripguard {
namespace {

Evaluator& self() { return *state.evaluator; }

_PyFrameEvalFunction installed() { return _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get()); }
void install(_PyFrameEvalFunction function) {
  _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), function);
}

PyObject* evaluate(PyThreadState* thread, _PyInterpreterFrame* frame, int is_throwing);

// While Dynamo is off, any evaluator but CPython's own would only slow each call of a Python function.
PyObject* evaluate_without_dynamo(PyThreadState* thread, _PyInterpreterFrame* frame, int is_throwing) {
  install(_PyEval_EvalFrameDefault);
  PyObject* result = _PyEval_EvalFrameDefault(thread, frame, is_throwing);
  if (self().outer_calls != 0 && installed() == _PyEval_EvalFrameDefault) install(evaluate);
  return result;
}

PyObject* evaluate(PyThreadState* thread, _PyInterpreterFrame* frame, int is_throwing) {
  if (FrameWatch* watch = state.frame_watch) {
    if (watch->covers(thread)) return watch->evaluate(thread, frame, is_throwing);
  } else if (self().frame_listener != nullptr) {
    self().frame_listener(frame);
  } else if (_PyInterpreterState_GetEvalFrameFunc(thread->interp) == evaluate) {
    return evaluate_without_dynamo(thread, frame, is_throwing);
  }
  Ref kept;
  // Given an error to throw, CPython raises it in the frame, and pops that.
  if (is_throwing == 0 && !eager_calls::note(frame, kept)) is_throwing = 1;
  size_t& outer_calls = self().outer_calls;
  ++outer_calls;
  PyObject* result = _PyEval_EvalFrameDefault(thread, frame, is_throwing);
  --outer_calls;
  return result;
}

// Dynamo's wrappers are the Python that turns it on. Ours have no frame, but note each call.
bool may_be_on_elsewhere() {
  if (InProgress<Wrapper*>::is_elsewhere()) return true;
  PyObject* current_frames = PySys_GetObject("_current_frames");
  const Ref wrappers = Ref::steal(PyImport_GetModule(TRIPGUARD_NAME("torch._dynamo.eval_frame")));
  if (current_frames == nullptr || !wrappers || !PyModule_Check(wrappers.get())) return true;
  const Ref by_thread = Ref::checked(PyObject_CallNoArgs(current_frames));
  Py_ssize_t position = 0;
  PyObject* thread = nullptr;
  PyObject* innermost = nullptr;
  while (PyDict_Next(by_thread.get(), &position, &thread, &innermost) != 0) {
    if (PyLong_AsUnsignedLong(thread) == PyThread_get_thread_ident()) continue;
    for (Ref next = Ref::borrow(innermost); next;) {
      auto* frame = reinterpret_cast<PyFrameObject*>(next.get());
      if (Ref::steal(PyFrame_GetGlobals(frame)).get() == PyModule_GetDict(wrappers.get())) return true;
      next = Ref::steal(as_object(PyFrame_GetBack(frame)));
    }
  }
  return false;
}

// Turns Dynamo on and off again for this thread, which has it put its evaluator back.
void let_dynamo_look() { const Setting compiler_on(self().set_callback, Py_False); }

}  // namespace

namespace evaluator {

void connect(Ref set_callback, Ref get_callback) {
  self().set_callback = std::move(set_callback);
  self().get_callback = std::move(get_callback);
  const Setting compiler_off(self().set_callback, Py_None);
  const Setting compiler_on(self().set_callback, Py_False);
  self().dynamos = installed();
}

bool put_in_place() {
  Evaluator& ours = self();
  const bool is_wanted = state.frame_watch != nullptr || ours.frame_listener != nullptr;
  if (!ours.set_callback || (!is_wanted && !eager_calls::is_counting())) return false;
  if (installed() != ours.dynamos) {
    ours.has_rival = installed() != _PyEval_EvalFrameDefault && installed() != evaluate;
    if (!ours.has_rival) install(evaluate);
    return !ours.has_rival;
  }
  if (ours.has_rival) return false;
  // Dynamo is on, for this thread or another. It looks at the evaluator again whenever a thread turns it on.
  const Setting compiler_off(ours.set_callback, Py_None);
  install(evaluate);
  const Setting compiler_on(ours.set_callback, Py_False);
  if (installed() != evaluate) return true;
  install(ours.dynamos);  // this PyTorch did not look
  return false;
}

InPlace::InPlace() {
  put_in_place();
  ++self().outer_calls;
}

InPlace::~InPlace() {
  if (--self().outer_calls == 0 && state.frame_watch == nullptr && installed() == evaluate) {
    install(_PyEval_EvalFrameDefault);
  }
}

DynamoAside::DynamoAside() {
  const Evaluator& ours = self();
  if (installed() != ours.dynamos || ours.has_rival || invoke(ours.get_callback).get() != Py_None) return;
  if (may_be_on_elsewhere()) return;
  install(_PyEval_EvalFrameDefault);
  let_dynamo_look();
  is_aside_ = installed() == ours.dynamos;  // or else this PyTorch would not bring it back for a thread
  install(is_aside_ ? _PyEval_EvalFrameDefault : ours.dynamos);
}

DynamoAside::~DynamoAside() {
  if (!is_aside_) return;
  Ref in_flight = PyErr_Occurred() != nullptr ? cpython::take_error() : Ref();
  const Ref done = Ref::steal(guarded([] {
    put_in_place();
    let_dynamo_look();
    return Ref::borrow(Py_None);
  }));
  if (in_flight) cpython::restore_error(std::move(in_flight));
}

}  // namespace evaluator

Ref WatchingCallbacks::call(Call call) const {
  Ref callback = call.forward(original.get());
  if (callback && callback.get() != Py_None) evaluator::put_in_place();
  return callback;
}

}  // namespace tripguard
