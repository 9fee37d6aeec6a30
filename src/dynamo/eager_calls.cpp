#include "dynamo/eager_calls.h"

#include <algorithm>
#include <vector>

#include "base/cpython.h"
#include "base/in_progress.h"
#include "dynamo/evaluator.h"
#include "dynamo/host.h"
#include "source/scope.h"

namespace tripguard {

struct EagerCalls {
  Ref get_region;
  Py_ssize_t slot = -1;  // of each code object's counts, among its extra data
  size_t counts = 0;
  std::pair<const void*, PyObject*> left_out;  // a stack and a code object
};

namespace {

using Counts = std::vector<Rc<EagerCount>>;

EagerCalls& self() { return *state.eager_calls; }

Counts* counts_of(PyObject* code) { return static_cast<Counts*>(cpython::code_extra(code, self().slot)); }

// Null unless this thread is inside a compiled call, and one of the counts is for its region.
EagerCount* count_for_this_call(const Counts& counts) {
  const bool is_listening = invoke(state.evaluator->get_callback).get() != Py_None;
  for (const Rc<EagerCount>& count : counts) {
    if (!is_listening && !(count->skips_callees && InProgress<Wrapper*>::innermost())) continue;
    if (!count->region || *count->region == PyLong_AsLong(invoke(self().get_region).get()))
      return count.get();
  }
  return nullptr;
}

// Gives what is to be kept until the call ends.
Ref note_call(_PyInterpreterFrame* frame, PyObject* code, const Counts& counts) {
  if (self().left_out.second == code && self().left_out.first == cpython::current_stack()) {
    self().left_out = {};
    return {};
  }
  EagerCount* count = count_for_this_call(counts);
  if (count == nullptr) return {};
  if (count->period == 0 || ++count->since_listened < count->period || !count->listener) {
    ++count->calls;
    return {};
  }
  count->since_listened = 0;
  const Ref listener = count->listener;
  const Setting compiler_off(state.evaluator->set_callback, Py_None);
  PyObject* function = cpython::function_of(frame);
  const std::vector<PyObject*> parameters = cpython::parameters_of(frame);
  Scope scope(function, reinterpret_cast<PyCodeObject*>(code), parameters);
  Ref kept = Ref::checked(
      PyObject_CallFunctionObjArgs(listener.get(), code, scope.locals(), scope.globals(), nullptr));
  evaluator::put_in_place();
  return kept;
}

}  // namespace

namespace eager_calls {

void connect(Ref get_region) {
  if (self().slot < 0) {
    self().slot = cpython::new_code_extra([](void* counts) { delete static_cast<Counts*>(counts); });
  }
  self().get_region = std::move(get_region);
}

bool is_counting() { return self().counts != 0 && self().get_region; }

void start(PyObject* code, const Rc<EagerCount>& count) {
  if (self().slot < 0 || count->is_counting) raise(PyExc_ValueError, "this count cannot start");
  if (counts_of(code) == nullptr) cpython::set_code_extra(code, self().slot, new Counts());
  counts_of(code)->push_back(count);
  count->is_counting = true;
  ++self().counts;
  evaluator::put_in_place();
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

bool note(_PyInterpreterFrame* frame, Ref& kept) {
  PyObject* code = cpython::code_of(frame);
  const Counts* counts = is_counting() ? counts_of(code) : nullptr;
  if (counts == nullptr) return true;
  bool may_run = false;
  guarded([&] {
    kept = note_call(frame, code, *counts);
    may_run = true;
    return Ref();
  });
  return may_run;
}

}  // namespace eager_calls
}  // namespace tripguard
