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
    // A list of functions to call before each call. Each returns one to call after it.
    Ref hooks;
    Ref count_hook;  // the hook that counts calls, if the engine can do that for it
    Ref region;
    bool fullgraph;
  };

  explicit Wrapper(Settings settings) : settings_(std::move(settings)) {}
  Ref call(Call call);
  // Serves a call of a Python function that is made inside this wrapper's call. Empty if that is left to
  // PyTorch's frame hook.
  std::optional<Ref> call_inside(PyObject* function, Call call);
  [[nodiscard]] std::array<PyObject*, 5> references() const {
    return {settings_.stock.get(), settings_.function.get(), settings_.callback.get(), settings_.hooks.get(),
            settings_.count_hook.get()};
  }

 private:
  // A Python function, with the object that it is bound to, and the entries of its code.
  struct Target {
    Ref callable;
    PyObject* function = nullptr;
    PyObject* self = nullptr;
    Rc<FrameCache> cache;
    bool takes_first = true;  // false if the call's first argument is the module whose `forward` this is

    [[nodiscard]] Call arguments(Call call) const { return takes_first ? call : call.without_first(); }
  };

  [[nodiscard]] static std::optional<StepAside> obstacle();
  Target target(Call call);
  // On a module class, PyTorch compiles both `__call__` and the `_call_impl` that it calls. For the first of
  // those wrappers this gives the second, and otherwise null.
  [[nodiscard]] Ref twin(Call call) const;
  // Null unless a direct lookup may choose among the entries of this function's code.
  Rc<FrameCache> cache_of(PyObject* function);
  // Empty if the call must go to PyTorch's wrapper after all.
  std::optional<Ref> serve(Call call);
  std::optional<Ref> enter(const Target& target, Call call);
  Ref call_with_compiler(PyObject* function, Call call);
  // Null on a miss.
  static Rc<FrameEntry> look_up(const Target& target, Call call);
  // For an entry that needs nothing of the compiler.
  static Ref run(const Rc<FrameEntry>& entry, const Target& target, Call call);

  Settings settings_;
  // What `Host::resolve` has said, in this epoch, of the code that this wrapper's calls have run.
  std::vector<std::pair<Ref, Rc<FrameCache>>> caches_;
  uint64_t epoch_ = 0;
  bool was_called_ = false;
};

}  // namespace tripguard
