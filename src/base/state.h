// All the state that the engine has for the process, and for each thread.
//
// The GIL serialises every access. Nothing here is ever destroyed, since that could happen after the
// interpreter has gone.
#pragma once

#include <Python.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <tuple>

#include "base/counters.h"
#include "base/torch_abi.h"

namespace tripguard {

// An object that is made on first use. T need only be complete where it is used.
template <typename T>
class Lazy {
 public:
  T& operator*() {
    if (object_ == nullptr) [[unlikely]] {
      object_ = new T();
    }
    return *object_;
  }
  T* operator->() { return &**this; }

 private:
  T* object_ = nullptr;
};

// What tests and reports turn on.
struct Switches {
  bool verify = false;    // compare each verdict with the plain evaluator and the entry's oracle
  bool stress = false;    // collect garbage and re-arm on every check
  bool portable = false;  // use no vector code
  bool profile = false;   // time the lookups of entries that have a meter
  unsigned blind = 0;     // one bit for each Cause that witnesses ignore, to prove that tests notice
};

// Each layer defines its own part.
struct ConstantTypes;
struct KindTable;
struct NodeTable;
struct Routines;
struct LastBlame;
struct Host;
struct Evaluator;
struct EagerCalls;
class FrameWatch;
class Watcher;
class Journal;
class Wrapper;
class CheckpointPass;

struct Outputs;
struct Walk;
struct EntryList;
class OwnedRefs;
class Parameters;
template <typename T>
class Pool;
template <typename T>
struct NotedValues;

// A frame whose miss is being served. The objects are borrowed.
struct MissedFrame {
  PyObject* code;
  PyObject* globals;
  bool is_with_dynamo = false;  // Dynamo has been asked to compile it
};

struct State {
  Counters counters;
  Switches switches;
  uint64_t last_serial = 0;
  PyObject* verification_error = nullptr;  // the class of the exception that `verify` raises

  const char* stretch_without_python = nullptr;  // see NoPython

  // Functions of CPython's that it does not export. They are read from probe objects at import.
  std::array<getattrofunc, 2> getattr_dispatchers{};
  getter instance_dict_getter = nullptr;
  vectorcallfunc function_vectorcall = nullptr;

  TensorRuntime tensors;
  TorchSymbols torch;

  Lazy<ConstantTypes> constant_types;
  Lazy<KindTable> kinds;
  Lazy<NodeTable> nodes;
  Lazy<Routines> routines;
  Lazy<Watcher> watcher;
  Lazy<Journal> journal;
  Lazy<LastBlame> last_blame;
  Lazy<Host> host;
  Lazy<Evaluator> evaluator;
  Lazy<EagerCalls> eager_calls;
  FrameWatch* frame_watch = nullptr;  // the innermost
  std::tuple<Lazy<NotedValues<MissedFrame>>, Lazy<NotedValues<Wrapper*>>, Lazy<NotedValues<CheckpointPass*>>>
      in_progress;
  std::tuple<Lazy<Pool<OwnedRefs>>, Lazy<Pool<Outputs>>, Lazy<Pool<Walk>>, Lazy<Pool<EntryList>>,
             Lazy<Pool<Parameters>>>
      pools;
};
inline constinit State state;

// It has no destructor, since a thread may end without the GIL. Whoever sets a pointer must clear it.
//
// Greenlets share all of this. What belongs to one call goes in an `InProgress`, or names its stack.
struct ThreadState {
  LocalKeys* dispatch_keys;  // this thread's copy of PyTorch's variable
  bool modes_visible;        // whether dispatch modes show in the keys that guards see
  int checks_running;        // PyTorch's locks on their entries are held by the thread
  uint64_t connection;       // the value of Host::connection when `modes_visible` was last read from PyTorch
  uint64_t ready_feed;       // the feed that `ready_outputs` are for
  const void* ready_stack;   // and the stack of the call
  Outputs* ready_outputs;
  bool ready_is_direct;  // the lookup that left them was the native wrapper's
  // The plan of the autograd function that is about to be applied. It is only ever compared.
  const void* expected_forward;
};
inline ThreadState& this_thread() {
  static constinit thread_local ThreadState thread{};
  return thread;
}

// A number that is never given out again, and is never 0.
inline uint64_t next_serial() { return ++state.last_serial; }

inline void count(StepAside reason) { ++state.counters.asides[static_cast<size_t>(reason)]; }

// A member that counts the live instances of its class.
template <Counted kind>
struct InstanceCount {
  InstanceCount() { ++state.counters.alive[static_cast<size_t>(kind)]; }
  InstanceCount(const InstanceCount&) = delete;
  InstanceCount& operator=(const InstanceCount&) = delete;
  ~InstanceCount() { --state.counters.alive[static_cast<size_t>(kind)]; }
};

}  // namespace tripguard
