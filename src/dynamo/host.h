// What the call path knows of Dynamo. The Python side supplies every object here, in `runtime/calls.py`.
#pragma once

#include <vector>

#include "base/cpython.h"
#include "base/pool.h"
#include "base/ref.h"
#include "base/state.h"

namespace tripguard {

// A variable that is absent, None, False, zero or an empty dict unless something unusual is going on.
class Flag {
 public:
  Flag() = default;
  // `owner` is a dict, or a threading.local.
  Flag(Ref owner, Ref name);
  // Borrowed, or null.
  [[nodiscard]] PyObject* value() const;
  [[nodiscard]] bool is_set() const;

 private:
  Ref owner_;
  Ref name_;
  cpython::RepeatedLookup lookup_;
  // gevent and eventlet replace threading.local with a class that has a dict for each greenlet.
  bool is_for_threads_ = false;
  // The dict that a threading.local has for the thread that asked last. Any other class is asked each time.
  mutable Ref variables_;
  mutable uint64_t thread_ = 0;
};
bool any_set(const std::vector<Flag>& flags);

class FrameCache;

struct Host {
  bool active = false;
  // False while PyTorch's lookup does more than pick an entry, or picks in another order.
  bool lookup_is_plain = true;
  // Whether PyTorch's wrapper puts the thread's dispatch keys back after a call.
  bool restores_keys = true;
  // Whether a debugger wants to hear of each compiled frame.
  bool has_debugger = false;
  // Changes whenever the answer of `resolve` may.
  uint64_t epoch = 1;
  // Counts the calls of `enable()`. While Tripguard is off, no patch reports what threads change.
  uint64_t connection = 0;
  int checks_running = 0;
  std::vector<std::pair<const void*, Ref>> kept_errors;  // each with the stack that it was raised on
  Ref deferred;                                          // to be called once no check is running

  Ref set_eval_frame;
  Ref set_skip_guards;
  Ref set_region;
  Ref set_frame_count;
  Ref set_nested_error;
  Ref nested_skip;  // the value for `set_nested_error` under which such frames are skipped
  Ref wants_nested_error;
  Ref modes_visible;  // () -> whether this thread's dispatch modes show in the keys that guards see
  Ref layer_depth;
  Ref pop_layers;
  Ref resolve;  // (code, callback, region) -> the Cache that a direct call may use, or None
  FrameCache* (*unwrap_cache)(PyObject* resolved) = nullptr;  // null for None
  Ref on_error;                                               // (exception) -> the exception to raise instead
  Ref namespace_of_wrappers;
  Ref disable_code;        // of the wrapper around a graph; null if it is not one that we know
  Ref wrapper_code;        // of the function that stands in front of a native wrapper
  Ref generation_tracker;  // it counts calls
  Ref make_plan;  // (graph, the shapes that guards prove) -> what to call instead; null if there are none
  Ref module_class;
  Ref module_call;  // null unless these two are the ones that we know
  Ref module_call_impl;
  Flag stance;
  mutable Ref default_stance;  // the last one that was found to be the default
  std::vector<Flag> tracing;
  std::vector<Flag> profiling;
  std::vector<Flag> global_hooks;

  [[nodiscard]] bool stance_is_default() const;
  [[nodiscard]] bool is_profiling() const;
  // Under a tracer or a debugger.
  [[nodiscard]] bool is_tracing() const;
};
inline Host& host() { return *state.host; }

// Reads whether guards see this thread's dispatch modes. That is needed once after each `enable()`, since a
// patch reports later changes.
void catch_up(ThreadState& thread);

// Counts a check as running for as long as it lives. PyTorch's lookup may be holding a lock and walking its
// entries meanwhile, so compiled calls on this thread run eagerly, and a reset waits.
class Checking : NonMovable {
 public:
  Checking() {
    if (thread_.connection != host().connection) catch_up(thread_);
    ++thread_.checks_running;
    ++host().checks_running;
  }
  ~Checking() {
    --thread_.checks_running;
    --host().checks_running;
  }

 private:
  ThreadState& thread_ = this_thread();
};

// PyTorch turns any exception in a guard into a miss. So it is kept, and raised at the next chance.
void keep_error();
bool has_kept_error();
// Null if there is none.
Ref take_kept_error();
void raise_kept_error();
// Runs what was deferred, if no check is running.
void run_deferred();

// Calls a function of the host, and throws if it raises.
inline Ref invoke(const Ref& function) { return Ref::checked(PyObject_CallNoArgs(function.get())); }
inline Ref invoke(const Ref& function, PyObject* argument) {
  return Ref::checked(PyObject_CallOneArg(function.get(), argument));
}

// Calls `setter(value)` now, and `setter(what that returned)` at the end of the scope.
class Setting : NonMovable {
 public:
  Setting(const Ref& setter, PyObject* value) : setter_(setter), prior_(invoke(setter, value)) {}
  ~Setting();
  [[nodiscard]] PyObject* prior() const { return prior_.get(); }

 private:
  const Ref& setter_;
  Ref prior_;
};

// Keeps Dynamo from seeing frames until the end of the scope.
class CompilerOff : NonMovable {
 public:
  CompilerOff() = default;
  ~CompilerOff();
  // The frame callback that was set before.
  [[nodiscard]] PyObject* prior() const { return prior_.get(); }

 private:
  Ref prior_ = invoke(host().set_eval_frame, Py_None);
};

// Calls one of PyTorch's own checks. They turn `__torch_function__` off, and leave it so if they raise.
PyObject* call_stock_check(PyObject* check, PyObject* locals);

// Calls a function as a `finally` clause would: if it raises, its exception takes the place of any other.
// False if it raised.
bool call_finally(PyObject* function, PyObject* argument = nullptr) noexcept;

}  // namespace tripguard
