// Asserts that no Python code runs in a stretch of the engine.
#pragma once

#include <Python.h>

#include <utility>

#include "base/state.h"

namespace tripguard {

#ifdef NDEBUG
inline constexpr bool kChecksInvariants = false;
#else
inline constexpr bool kChecksInvariants = true;
#endif

// While one of these lives, a debug or sanitizer build replaces CPython's frame evaluator with one that
// aborts. That catches every way into Python: a user's `__eq__`, a finaliser, a signal handler, another
// thread. In a release build it compiles to nothing.
class NoPython {
 public:
  // `stretch` completes the message "Python code ran during ...".
  explicit NoPython(const char* stretch) {
    if constexpr (kChecksInvariants) {
      outer_stretch_ = std::exchange(state.stretch_without_python, stretch);
      outer_evaluator_ = _PyInterpreterState_GetEvalFrameFunc(PyInterpreterState_Get());
      _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), refuse);
    }
  }
  NoPython(const NoPython&) = delete;
  NoPython& operator=(const NoPython&) = delete;
  ~NoPython() {
    if constexpr (kChecksInvariants) {
      _PyInterpreterState_SetEvalFrameFunc(PyInterpreterState_Get(), outer_evaluator_);
      state.stretch_without_python = outer_stretch_;
    }
  }

 private:
  static PyObject* refuse(PyThreadState* /*thread*/, _PyInterpreterFrame* /*frame*/, int /*throwing*/) {
    std::array<char, 128> message{};
    PyOS_snprintf(message.data(), message.size(), "Python code ran during %s", state.stretch_without_python);
    Py_FatalError(message.data());
  }

  const char* outer_stretch_ = nullptr;
  _PyFrameEvalFunction outer_evaluator_ = nullptr;
};

}  // namespace tripguard
