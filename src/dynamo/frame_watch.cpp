#include "dynamo/frame_watch.h"

#include "base/cpython.h"
#include "base/state.h"
#include "dynamo/evaluator.h"

namespace tripguard {
namespace {

// Hides our own callbacks from this watch, and from profilers and debuggers.
class Unwatched : NonMovable {
 public:
  Unwatched() { PyThreadState_EnterTracing(thread_); }
  ~Unwatched() { PyThreadState_LeaveTracing(thread_); }

 private:
  PyThreadState* thread_ = PyThreadState_Get();
};

Ref list_of(std::span<PyObject* const> values, PyObject* absent) {
  Ref list = Ref::checked(PyList_New(std::ssize(values)));
  for (Py_ssize_t i = 0; i < std::ssize(values); ++i) {
    PyList_SET_ITEM(list.get(), i, Py_NewRef(values[i] == nullptr ? absent : values[i]));
  }
  return list;
}

}  // namespace

FrameWatch::FrameWatch(Ref classify, Ref on_start, Ref absent, bool is_in_a_node)
    : classify_(std::move(classify)),
      on_start_(std::move(on_start)),
      absent_(std::move(absent)),
      stack_(cpython::current_stack()),
      outer_(std::exchange(state.frame_watch, this)) {
  now_.is_in_a_node = is_in_a_node;
  is_complete_ = evaluator::put_in_place() && thread_->tracing == 0;
}

void FrameWatch::stop() {
  for (FrameWatch** link = &state.frame_watch; *link != nullptr; link = &(*link)->outer_) {
    if (*link != this) continue;
    *link = outer_;
    return;
  }
}

Treatment FrameWatch::treatment_of(_PyInterpreterFrame* frame) {
  static const Py_ssize_t slot = cpython::new_code_extra(nullptr);
  PyObject* code = cpython::code_of(frame);
  uint64_t known = address_of(cpython::code_extra(code, slot));
  if (known == 0) {
    const Unwatched unwatched;
    PyObject* globals = PyFunction_GET_GLOBALS(cpython::function_of(frame));
    const Ref answer = Ref::checked(PyObject_CallFunctionObjArgs(classify_.get(), code, globals, nullptr));
    known = PyLong_AsUnsignedLongLong(answer.get());
    cpython::set_code_extra(code, slot, reinterpret_cast<void*>(known));  // NOLINT(performance-no-int-to-ptr)
  }
  return static_cast<Treatment>(known);
}

Ref FrameWatch::ask(_PyInterpreterFrame* frame, bool is_invited) {
  const Unwatched unwatched;
  const Ref parameters = list_of(cpython::parameters_of(frame), absent_.get());
  return Ref::checked(PyObject_CallFunctionObjArgs(on_start_.get(), cpython::function_of(frame),
                                                   parameters.get(), is_invited ? Py_True : Py_False,
                                                   now_.is_in_a_node ? Py_True : Py_False, nullptr));
}

PyObject* FrameWatch::evaluate(PyThreadState* thread, _PyInterpreterFrame* frame, int is_throwing) {
  const bool is_invited = now_.frame != nullptr && now_.frame == cpython::current_frame(thread);
  Treatment treatment = Treatment::pass;
  Ref in_flight = is_throwing != 0 && PyErr_Occurred() != nullptr ? cpython::take_error() : Ref();
  const Ref watcher = Ref::steal(guarded([&] {
    treatment = treatment_of(frame);
    if (treatment == Treatment::ask_if_invited) treatment = is_invited ? Treatment::ask : Treatment::pass;
    // Another greenlet shares this thread, and is no part of the run.
    if (treatment != Treatment::pass && cpython::current_stack() != stack_) treatment = Treatment::pass;
    if (treatment != Treatment::ask) return Ref();
    Ref answer = ask(frame, is_invited);
    if (!PyLong_Check(answer.get())) return answer;
    treatment = static_cast<Treatment>(PyLong_AsLong(answer.get()));
    return Ref();
  }));
  // Python has caught all but a KeyboardInterrupt and its like. CPython raises that in the frame.
  if (PyErr_Occurred() != nullptr) return _PyEval_EvalFrameDefault(thread, frame, 1);
  if (in_flight) cpython::restore_error(std::move(in_flight));
  if (treatment == Treatment::pass && !is_invited)
    return _PyEval_EvalFrameDefault(thread, frame, is_throwing);
  return evaluate_in({.frame = watcher ? frame : nullptr,
                      .watcher = watcher.get(),
                      .is_in_a_node = now_.is_in_a_node || watcher || treatment == Treatment::open,
                      .is_muted = treatment == Treatment::mute},
                     thread, frame, is_throwing);
}

PyObject* FrameWatch::evaluate_in(Place place, PyThreadState* thread, _PyInterpreterFrame* frame,
                                  int is_throwing) {
  const Place outer = std::exchange(now_, place);
  const Py_tracefunc before = thread->c_tracefunc;
  if (before != trace) others_tracer_ = before;
  const Py_tracefunc during = place.watcher != nullptr ? trace : others_tracer_;
  if constexpr (!cpython::kHasMonitoring) cpython::set_tracer(thread, during);
  PyObject* result = _PyEval_EvalFrameDefault(thread, frame, is_throwing);
  if constexpr (!cpython::kHasMonitoring) {
    if (thread->c_tracefunc != during) {  // a debugger has come or gone
      others_tracer_ = thread->c_tracefunc;
      is_complete_ &= place.watcher == nullptr;
    }
    cpython::set_tracer(thread, before == trace ? trace : others_tracer_);
  }
  now_ = outer;
  return result;
}

int FrameWatch::trace(PyObject* argument, PyFrameObject* frame, int event, PyObject* value) {
  const FrameWatch* watch = state.frame_watch;
  if (watch == nullptr) return 0;
  if (event == PyTrace_OPCODE) {
    const Ref result = Ref::steal(guarded(
        [&] { return on_instruction(Ref::checked(PyLong_FromLong(PyFrame_GetLasti(frame))).get()); }));
    return result ? 0 : -1;
  }
  if (event == PyTrace_CALL && PyObject_SetAttrString(as_object(frame), "f_trace_opcodes", Py_True) < 0)
    return -1;
  return watch->others_tracer_ == nullptr ? 0 : watch->others_tracer_(argument, frame, event, value);
}

Ref FrameWatch::on_instruction(PyObject* offset) {
  const FrameWatch* watch = state.frame_watch;
  PyThreadState* thread = PyThreadState_Get();
  if (watch == nullptr || watch->thread_ != thread || watch->now_.frame != cpython::current_frame(thread)) {
    return Ref::borrow(Py_None);
  }
  return Ref::checked(PyObject_CallOneArg(watch->now_.watcher, offset));
}

namespace {

std::vector<PyObject*> checked_slots(_PyInterpreterFrame* frame, size_t begin, size_t end) {
  const auto* code = frame == nullptr ? nullptr : reinterpret_cast<PyCodeObject*>(cpython::code_of(frame));
  if (code == nullptr || begin > end || std::cmp_greater(end, code->co_nlocalsplus + code->co_stacksize)) {
    raise(PyExc_IndexError, "the frame that is being watched has no such slots");
  }
  return cpython::slots_of(frame, begin, end);
}

}  // namespace

Ref FrameWatch::slots(size_t begin, size_t end) {
  const FrameWatch* watch = state.frame_watch;
  if (watch == nullptr) raise(PyExc_IndexError, "no frame is being watched");
  return list_of(checked_slots(watch->now_.frame, begin, end), watch->absent_.get());
}

bool FrameWatch::has_other_owners(size_t slot) {
  const FrameWatch* watch = state.frame_watch;
  PyObject* value = checked_slots(watch == nullptr ? nullptr : watch->now_.frame, slot, slot + 1).front();
  return value != nullptr && Py_REFCNT(value) > 1;
}

}  // namespace tripguard
