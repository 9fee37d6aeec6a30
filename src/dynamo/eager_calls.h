// Counts the calls of code that Dynamo has given up on, which PyTorch runs with no word to Python.
//
// Dynamo replaces CPython's frame evaluator, and passes each frame on to the evaluator that it found there.
// We put ours in that place. A call that hits an entry arrives with the entry's code, so one that arrives
// with the function's own code is running eagerly.
#pragma once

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

// The functions of Dynamo's that the count uses.
struct FrameHooks {
  Ref set_callback;
  Ref get_callback;
  Ref get_region;
};

namespace eager_calls {

// Nothing is counted before this, or after it is called with no hooks.
void connect(std::optional<FrameHooks> hooks);
void start(PyObject* code, const Rc<EagerCount>& count);
void stop(PyObject* code, EagerCount& count);
// The frame that this stack runs next is one that Python has been told of, and has counted.
void leave_out_next(PyObject* code);

// Puts our evaluator behind Dynamo's, if there is anything to count. Call it before Dynamo is turned on.
void watch();

// Watches for as long as it lives.
class Watching : NonMovable {
 public:
  Watching();
  ~Watching();
};

}  // namespace eager_calls

// Stands in for the function with which PyTorch's wrappers choose the callback that they are about to set.
struct WatchingCallbacks {
  static constexpr const char* kName = "tripguard._core.WatchingCallbacks";
  Ref original;

  [[nodiscard]] Ref call(Call call) const;
  [[nodiscard]] std::array<PyObject*, 1> references() const { return {original.get()}; }
};

}  // namespace tripguard
