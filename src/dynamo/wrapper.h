// The call path of a compiled function: what PyTorch's wrapper does, and then the lookup and the call.
#pragma once

#include "base/native_type.h"
#include "dynamo/frame_cache.h"

namespace tripguard {

// Serves an ordinary call itself. Under a stance, a tracer or a profiler, it hands the call to PyTorch's
// wrapper untouched.
class Wrapper {
 public:
  static constexpr const char* kName = "tripguard._core.Wrapper";

  struct Settings {
    Ref stock;     // PyTorch's wrapper
    Ref function;  // what that wraps
    Ref callback;  // the compiler's frame callback; null if every call is for PyTorch's wrapper
    Ref hooks;     // a list of functions to call before, each of which returns one to call after
    Ref region;
    bool fullgraph;
  };

  explicit Wrapper(Settings settings) : settings_(std::move(settings)) {}
  Ref call(Call call);
  [[nodiscard]] std::array<PyObject*, 5> references() const {
    return {settings_.stock.get(), settings_.function.get(), settings_.callback.get(), settings_.hooks.get(),
            code_.get()};
  }

 private:
  // A Python function, with the object that it is bound to, and the entries of its code.
  struct Target {
    Ref callable;
    PyObject* function = nullptr;
    PyObject* self = nullptr;
    Rc<FrameCache> cache;
  };

  [[nodiscard]] static std::optional<StepAside> obstacle();
  Target target();
  // Empty if the call must go to PyTorch's wrapper after all.
  std::optional<Ref> serve(Call call);
  std::optional<Ref> enter(const Target& target, Call call) const;
  static Ref look_up(const Target& target, Call call);

  Settings settings_;
  Ref code_;  // the code object that `cache_` was resolved for
  Rc<FrameCache> cache_;
  uint64_t epoch_ = 0;
};

}  // namespace tripguard
