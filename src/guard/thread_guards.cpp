// Guards on the calling thread, the process and the whole scope. They are always live.
#include <vector>

#include "base/in_progress.h"
#include "guard/guard.h"

namespace tripguard {
namespace {

// `check()` is true.
class Check : public Guard {
 public:
  explicit Check(Arguments arguments) : check_(arguments.callable(0)) {}
  bool holds(PyObject* /*value*/, Scope& /*scope*/) const override {
    return attempt_truth(PyObject_CallNoArgs(check_));
  }

 private:
  PyObject* check_;
};

// `check(locals)` is true.
class ScopePredicate : public Guard {
 public:
  explicit ScopePredicate(Arguments arguments) : check_(arguments.callable(0)) {}
  bool holds(PyObject* /*value*/, Scope& scope) const override {
    return attempt_truth(PyObject_CallOneArg(check_, scope.locals()));
  }

 private:
  PyObject* check_;
};

// The thread has no hooks for saved tensors, or else `check(None)` is true.
class NoSavedHooksOr : public Guard {
 public:
  explicit NoSavedHooksOr(Arguments arguments) : check_(arguments.callable(0)) {}
  bool holds(PyObject* /*value*/, Scope& /*scope*/) const override {
    return !thread_state::has_saved_tensor_hooks() || attempt_truth(PyObject_CallOneArg(check_, Py_None));
  }

 private:
  PyObject* check_;
};

// `check(value)` is true. It is asked again only once `version()` gives another int.
class Versioned : public Guard {
 public:
  explicit Versioned(Arguments arguments) : version_(arguments.callable(0)), check_(arguments.callable(1)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    const Ref version = attempt(PyObject_CallNoArgs(version_));
    if (!version || !PyLong_Check(version.get())) return false;
    const uint64_t now = PyLong_AsUnsignedLongLongMask(version.get());
    if (now != passed_at_ && !attempt_truth(PyObject_CallOneArg(check_, value))) return false;
    passed_at_ = now;
    return true;
  }

 private:
  PyObject* version_;
  PyObject* check_;
  mutable std::optional<uint64_t> passed_at_;
};

// The stack of torch function modes holds instances of the classes at these addresses.
class FunctionModes : public Guard {
 public:
  explicit FunctionModes(Arguments arguments) : mode_at_(arguments.callable(0)) {
    const Arguments classes = arguments.tuple(1);
    for (size_t i = 0; i < classes.size(); ++i) types_.push_back(classes.bits(i));
  }
  bool holds(PyObject* /*value*/, Scope& /*scope*/) const override {
    if (static_cast<size_t>(thread_state::function_mode_count()) != types_.size()) return false;
    for (size_t i = 0; i < types_.size(); ++i) {
      const Ref mode = attempt(PyObject_CallFunction(mode_at_, "n", static_cast<Py_ssize_t>(i)));
      if (!mode || address_of(Py_TYPE(mode.get())) != types_[i]) return false;
    }
    return true;
  }

 private:
  PyObject* mode_at_;
  std::vector<uint64_t> types_;
};

// The frame of this code that is about to run has these globals. It passes where there is no such frame.
class FrameGlobals : public Guard {
 public:
  explicit FrameGlobals(Arguments arguments)
      : code_(arguments.bits(0)), size_(arguments.bits(1)), globals_(arguments.bits(2)) {}
  bool holds(PyObject* /*value*/, Scope& scope) const override {
    uint64_t found = address_of(scope.globals());
    if (found == 0) found = cpython::globals_of_pushed_frame(code_, size_);
    if (const auto missed = InProgress<MissedFrame>::innermost(); found == 0 && missed) {
      found = address_of(missed->code) == code_ ? address_of(missed->globals) : 0;
    }
    return found == 0 || found == globals_;
  }

 private:
  uint64_t code_;
  size_t size_;
  uint64_t globals_;
};

const Registration kKinds{
    maker<FrameGlobals>("frame_globals"),
    maker<Check>("check"),
    maker<ScopePredicate>("scope_predicate"),
    maker<NoSavedHooksOr>("no_saved_hooks_or"),
    maker<Versioned>("versioned"),
    maker<FunctionModes>("function_modes"),
};

}  // namespace

}  // namespace tripguard
