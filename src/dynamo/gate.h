// The engine's places inside PyTorch's own lookup and cache.
#pragma once

#include "base/native_type.h"
#include "dynamo/frame_cache.h"

namespace tripguard {

// PyTorch's cache entry gets a root whose only guard is this one, which runs the engine's check. It is called
// with the frame's locals.
class Gate {
 public:
  static constexpr const char* kName = "tripguard._core.Gate";

  explicit Gate(Rc<FrameEntry> entry) : entry_(std::move(entry)) {}
  Ref call(Call call);
  [[nodiscard]] static std::array<PyObject*, 0> references() { return {}; }

 private:
  bool passes(PyObject* locals);

  Rc<FrameEntry> entry_;
};

// Stands in for the method that PyTorch calls after a miss. It raises what a gate could not, and calls
// `before` with the same arguments. That gives the result, or else a function `after(result, error)`, which
// gives the result to use, or None to let the error through. Unlike a Python wrapper, this adds no frame to
// the compiler's stack traces.
class MissHook {
 public:
  static constexpr const char* kName = "tripguard._core.MissHook";
  static constexpr bool kIsMethod = true;

  MissHook(Ref before, Ref original) : before_(std::move(before)), original_(std::move(original)) {}
  Ref call(Call call);
  [[nodiscard]] std::array<PyObject*, 2> references() const { return {before_.get(), original_.get()}; }

 private:
  Ref before_;
  Ref original_;
};

// A descriptor that leaves assignment to `function(instance, value)`. PyTorch assigns from a C++ destructor,
// maybe with an exception in flight or the compiler listening, so this puts both aside and never raises.
class AssignmentHook {
 public:
  static constexpr const char* kName = "tripguard._core.AssignmentHook";

  explicit AssignmentHook(Ref function) : function_(std::move(function)) {}
  Ref call(Call call) { return call.forward(function_.get()); }
  void assign(PyObject* instance, PyObject* value) noexcept;
  [[nodiscard]] std::array<PyObject*, 1> references() const { return {function_.get()}; }

 private:
  Ref function_;
};

}  // namespace tripguard
