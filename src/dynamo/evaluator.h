// Our frame evaluator, through which eager calls are counted and untraced code is watched.
//
// Dynamo replaces CPython's evaluator, and passes each frame on to the one that it found there. We put ours
// in that place, but only while there is something to count or to watch.
#pragma once

#include "base/native_type.h"
#include "base/shared.h"

namespace tripguard {

class Scope;
class Tree;

struct Evaluator {
  // Dynamo's functions for this thread's frame callback.
  Ref set_callback;
  Ref get_callback;
  _PyFrameEvalFunction dynamos = nullptr;
  bool has_rival = false;  // another tool has the place that ours would take
  // Calls in progress, in all threads, inside which Dynamo may be turned off and on again.
  size_t outer_calls = 0;
  // Set while a CUDA graph is captured: they hear of each frame that starts, and each entry that passes.
  void (*frame_listener)(_PyInterpreterFrame* frame) noexcept = nullptr;
  void (*entry_listener)(const Tree& tree, Scope& scope) = nullptr;
};

namespace evaluator {

void connect(Ref set_callback, Ref get_callback);
// Call this before Dynamo is turned on, or while it is. False if ours is not in place.
bool put_in_place();

// Keeps it in place for as long as this lives.
class InPlace : NonMovable {
 public:
  InPlace();
  ~InPlace();
};

// Takes Dynamo's evaluator away for as long as this lives, if no other thread needs it.
//
// Dynamo is off for the thread that compiles, but its evaluator stays, and under any evaluator but its own
// CPython is slower to call a Python function. A thread that turns Dynamo on meanwhile brings it back.
class DynamoAside : NonMovable {
 public:
  DynamoAside();
  ~DynamoAside();

 private:
  bool is_aside_ = false;
};

}  // namespace evaluator

// Stands in for the function with which PyTorch's wrappers choose the callback that they are about to set.
struct WatchingCallbacks {
  static constexpr const char* kName = "tripguard._core.WatchingCallbacks";
  Ref original;

  [[nodiscard]] Ref call(Call call) const;
  [[nodiscard]] std::array<PyObject*, 1> references() const { return {original.get()}; }
};

}  // namespace tripguard
