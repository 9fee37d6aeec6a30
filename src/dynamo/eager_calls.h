// Counts the calls of code that Dynamo has given up on, which PyTorch runs with no word to Python.
//
// Our frame evaluator sees each one. A call that hits an entry arrives there with the entry's code, so one
// that arrives with the function's own code is running eagerly.
#pragma once

#include <optional>

#include "base/native_type.h"
#include "base/shared.h"

namespace tripguard {

// The eager calls of one code object.
struct EagerCount final : RefCounted {
  std::optional<long> region;  // of `isolate_recompiles`; empty if calls from every region count
  bool skips_callees = false;  // Dynamo turns itself off before it passes such a frame on
  bool is_counting = false;
  uint64_t calls = 0;
  // Every `period`th call is given to `listener(code, variables, globals)` instead of being counted.
  // That may raise to refuse the call. What it returns is kept until the call ends.
  Ref listener;
  uint64_t period = 0;
  uint64_t since_listened = 0;
};

namespace eager_calls {

// Nothing is counted without this function of Dynamo's, which gives the thread's region.
void connect(Ref get_region);
bool is_counting();
void start(PyObject* code, const Rc<EagerCount>& count);
void stop(PyObject* code, EagerCount& count);
// The frame that this stack runs next is one that Python has been told of, and has counted.
void leave_out_next(PyObject* code);

// The frame is about to run. False, with an error set, if it must not. `kept` must outlive it.
bool note(_PyInterpreterFrame* frame, Ref& kept);

}  // namespace eager_calls
}  // namespace tripguard
