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
  Rc<FrameEntry> owed_despite_strict_guards(Check& check, Prefilter& prefilter) const;
  bool is_outranked(Check& check, Prefilter& prefilter) const;
  bool passes_while_disabled(PyObject* locals) const;

  Rc<FrameEntry> entry_;
};

// Stands in for the method that PyTorch calls after a miss. It raises what a gate could not, and calls
// `before` with the same arguments. That gives the result, or else a function `after(result, error)`, which
// gives the result to use, or None to let the error through. Unlike a Python wrapper, this adds no frame to
// the compiler's stack traces. Under a dispatch mode it first asks `is_passed_over()`, and if so stays out.
class MissHook {
 public:
  static constexpr const char* kName = "tripguard._core.MissHook";
  static constexpr bool kIsMethod = true;

  MissHook(Ref is_passed_over, Ref before, Ref original)
      : is_passed_over_(std::move(is_passed_over)),
        before_(std::move(before)),
        original_(std::move(original)) {}
  Ref call(Call call);
  [[nodiscard]] std::array<PyObject*, 3> references() const {
    return {is_passed_over_.get(), before_.get(), original_.get()};
  }

 private:
  Ref is_passed_over_;
  Ref before_;
  Ref original_;
};

// Stands in for the function that chooses a wrapper's frame callback. PyTorch holds a lock around each check,
// so a compiled call from inside one must not check again: it gets no callback, and runs eagerly.
struct EagerWhileChecking {
  static constexpr const char* kName = "tripguard._core.EagerWhileChecking";
  Ref original;

  [[nodiscard]] Ref call(Call call) const;
  [[nodiscard]] std::array<PyObject*, 1> references() const { return {original.get()}; }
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
