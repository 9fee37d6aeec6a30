// Shows Python the frames that start while a graph is traced, and each instruction of those that it chooses.
//
// Most frames are the compiler's own, and never reach Python. `_dynamo/untraced/frames.py` is the other half.
#pragma once

#include "base/native_type.h"
#include "base/shared.h"

namespace tripguard {

// What to do with a frame. `untraced/frames.py` has the same numbers.
enum class Treatment : uint8_t {
  pass = 1,
  ask,             // `on_start` decides
  ask_if_invited,  // the same, but only if its caller is being watched
  mute,            // nothing below it is part of the run
  open,            // it runs a node of the graph
};

// There is one at a time, since PyTorch compiles under a lock. A compile inside another sets the outer aside.
class FrameWatch : NonMovable {
 public:
  // `classify(code, globals)` gives a Treatment, once for each code object.
  // `on_start(function, parameters, is_invited, is_in_a_node)` gives another, or else a watcher. That is
  // called with the offset of each instruction that is about to run.
  FrameWatch(Ref classify, Ref on_start, Ref absent, bool is_in_a_node);
  ~FrameWatch() { stop(); }
  void stop();

  // False if some frames or instructions may have gone unseen.
  [[nodiscard]] bool is_complete() const { return is_complete_; }
  [[nodiscard]] bool covers(const PyThreadState* thread) const {
    return thread == thread_ && !now_.is_muted && thread->tracing == 0;
  }
  PyObject* evaluate(PyThreadState* thread, _PyInterpreterFrame* frame, int is_throwing);

  // The callback for `sys.monitoring`. It gives what the watcher does.
  static Ref on_instruction(PyObject* offset);
  // For a watcher: some of its frame's variables, which the value stack follows. An empty one is `absent`.
  static Ref slots(size_t begin, size_t end);
  static bool has_other_owners(size_t slot);

 private:
  struct Place {
    _PyInterpreterFrame* frame = nullptr;  // the innermost that is being watched
    PyObject* watcher = nullptr;
    bool is_in_a_node = false;
    bool is_muted = false;
  };

  Treatment treatment_of(_PyInterpreterFrame* frame);
  Ref ask(_PyInterpreterFrame* frame, bool is_invited);
  PyObject* evaluate_in(Place place, PyThreadState* thread, _PyInterpreterFrame* frame, int is_throwing);
  static int trace(PyObject* argument, PyFrameObject* frame, int event, PyObject* value);

  Ref classify_;
  Ref on_start_;
  Ref absent_;
  PyThreadState* thread_ = PyThreadState_Get();
  const void* stack_;
  FrameWatch* outer_;
  Py_tracefunc others_tracer_ = nullptr;  // CPython 3.11 has room for one, so ours passes events on
  Place now_;
  bool is_complete_ = true;
};

}  // namespace tripguard
