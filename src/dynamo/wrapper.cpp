#include "dynamo/wrapper.h"

#include "base/cpython.h"
#include "cache/parameters.h"
#include "dynamo/feed.h"
#include "dynamo/host.h"
#include "dynamo/module_call.h"

namespace tripguard {
namespace {

// Runs the hooks, and at the end of the scope what they returned.
class Hooks : NonMovable {
 public:
  explicit Hooks(PyObject* hooks) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(hooks); ++i) {
      cleanups_->add(invoke(Ref::borrow(PyList_GET_ITEM(hooks, i))));
    }
  }
  ~Hooks() {
    for (PyObject* cleanup : cleanups_->objects()) {
      if (!call_finally(cleanup)) break;
    }
  }

 private:
  Pool<OwnedRefs>::Lease cleanups_ = Pool<OwnedRefs>::lease();
};

// A graph that raises can leave dispatch keys and functorch layers behind.
class DispatchState : NonMovable {
 public:
  DispatchState() = default;
  ~DispatchState() {
    call_finally(host().pop_layers.get(), depth_.get());
    if (host().restores_keys) thread_state::set_local_keys(keys_);
  }

 private:
  Ref depth_ = invoke(host().layer_depth);
  LocalKeys keys_ = thread_state::local_keys();
};

// PyTorch counts the frames that run under `fullgraph`, and compiles nothing inside them. Setting a count
// of zero or more has no effect while one is running.
class FrameCount : NonMovable {
 public:
  explicit FrameCount(bool fullgraph) {
    const Ref prior = set(1);
    is_nested_ = PyLong_AsLong(prior.get()) >= 0;
    is_running_ = !is_nested_ && fullgraph;
    if (!is_nested_ && !fullgraph) set(-1);
  }
  ~FrameCount() {
    if (is_running_) call_finally(host().set_frame_count.get(), Ref::steal(PyLong_FromLong(-1)).get());
  }
  [[nodiscard]] bool is_nested() const { return is_nested_; }

 private:
  static Ref set(long count) {
    return invoke(host().set_frame_count, Ref::checked(PyLong_FromLong(count)).get());
  }
  bool is_nested_;
  bool is_running_;
};

// A function like `original`, with other code. It is made anew each time, since keeping it would keep the
// closure alive.
Ref with_code(PyObject* original, PyObject* code) {
  Ref made = Ref::checked(PyFunction_New(code, PyFunction_GET_GLOBALS(original)));
  auto* function = reinterpret_cast<PyFunctionObject*>(made.get());
  function->func_closure = Py_XNewRef(PyFunction_GET_CLOSURE(original));
  function->func_defaults = Py_XNewRef(PyFunction_GET_DEFAULTS(original));
  function->func_kwdefaults = Py_XNewRef(PyFunction_GET_KW_DEFAULTS(original));
  Py_SETREF(function->func_builtins, Py_NewRef(reinterpret_cast<PyFunctionObject*>(original)->func_builtins));
  return made;
}

// Ends a call: drops graph inputs that were not taken, raises an error that a guard kept, and runs a reset
// that was waiting.
Ref finish(Ref result) {
  Feed::withdraw();
  if (this_thread().checks_running == 0) {
    if (!result) {
      Py_CLEAR(this_thread().pending_error);
      return result;
    }
    raise_kept_error();
    run_deferred();
  }
  return result;
}

}  // namespace

std::optional<StepAside> Wrapper::obstacle() {
  const Host& dynamo = host();
  if (this_thread().checks_running != 0) return StepAside::nested;
  if (!dynamo.stance_is_default()) return StepAside::stance;
  if (any_set(dynamo.tracing) || invoke(dynamo.is_jit_tracing).get() != Py_False ||
      PyThreadState_Get()->tracing != 0 || invoke(dynamo.debugger).get() != Py_None) {
    return StepAside::tracing;
  }
  if (dynamo.is_profiling()) return StepAside::profiler;
  return std::nullopt;
}

Ref Wrapper::call(Call call) {
  if (Py_EnterRecursiveCall(" in a compiled function") != 0) return {};
  struct Leave {
    ~Leave() { Py_LeaveRecursiveCall(); }
  } const leave;
  // At shutdown, as in a `__del__`, PyTorch's modules may have been emptied already.
  if (Py_IsInitialized() == 0) return call.forward(settings_.function.get());
  if (host().active && settings_.callback) {
    if (const auto aside = obstacle()) {
      count(*aside);
    } else if (auto result = serve(call)) {
      return finish(PyErr_Occurred() != nullptr ? Ref() : std::move(*result));
    }
  }
  return finish(call.forward(settings_.stock.get()));
}

Wrapper::Target Wrapper::target() {
  Target found{skip_to_forward(settings_.function.get())};
  PyObject* function = found.callable.get();
  if (PyMethod_Check(function)) {
    found.self = PyMethod_GET_SELF(function);
    function = PyMethod_GET_FUNCTION(function);
  }
  if (!PyFunction_Check(function) || !host().lookup_is_plain) return found;
  found.function = function;
  if (epoch_ != host().epoch || code_.get() != PyFunction_GET_CODE(function)) {
    const uint64_t epoch = host().epoch;
    Ref code = Ref::borrow(PyFunction_GET_CODE(function));
    const Ref cache = Ref::checked(PyObject_CallFunctionObjArgs(
        host().resolve.get(), code.get(), settings_.callback.get(), settings_.region.get(), nullptr));
    const auto old = std::pair(std::exchange(cache_, Rc(host().unwrap_cache(cache.get()))),
                               std::exchange(code_, std::move(code)));
    epoch_ = epoch;
  }
  if (cache_ && cache_->confirmed && code_.get() == PyFunction_GET_CODE(function)) found.cache = cache_;
  return found;
}

std::optional<Ref> Wrapper::serve(Call call) {
  const Host& dynamo = host();
  const Setting compiler_off(dynamo.set_eval_frame, Py_None);
  run_deferred();
  const Target found = target();
  const FrameCount frames(settings_.fullgraph);
  if (frames.is_nested()) {
    count(StepAside::nested);
    return std::nullopt;
  }
  if (!settings_.fullgraph) return enter(found, call);
  if (!found.cache || invoke(dynamo.wants_nested_error).get() != Py_False) {
    count(StepAside::lookup);
    return std::nullopt;
  }
  const Setting nested_error(dynamo.set_nested_error, dynamo.nested_skip.get());
  return enter(found, call);
}

std::optional<Ref> Wrapper::enter(const Target& target, Call call) const {
  const Host& dynamo = host();
  const Hooks hooks(settings_.hooks.get());
  const Setting skip_guards(dynamo.set_skip_guards, Py_False);
  const Setting region(dynamo.set_region, settings_.region.get());
  const DispatchState dispatch;

  const Ref compiled = target.cache ? look_up(target, call) : Ref();
  if (compiled) {
    ++state.counters.direct_calls;
  } else {
    count(StepAside::lookup);
    if (settings_.fullgraph) return std::nullopt;
  }

  Ref result;
  {
    const Setting compiler_on(dynamo.set_eval_frame,
                              settings_.fullgraph ? Py_None : settings_.callback.get());
    result = call.forward(compiled ? compiled.get() : settings_.function.get());
  }
  if (!result) cpython::restore_error(invoke(dynamo.on_error, cpython::take_error().get()));
  return result;
}

Ref Wrapper::look_up(const Target& target, Call call) {
  const Checking checking;
  const auto parameters = Pool<Parameters>::lease();
  const Ref code = Ref::borrow(PyFunction_GET_CODE(target.function));
  if (!parameters->bind(target.function, target.self, call)) return {};
  Scope scope(target.function, reinterpret_cast<PyCodeObject*>(code.get()), parameters->values());
  Check check(scope);
  const Rc<FrameEntry> entry = target.cache->look_up(check);
  if (!entry || !entry->code || code.get() != PyFunction_GET_CODE(target.function)) {
    target.cache->confirmed = false;
    return {};
  }
  count(check);
  if (entry->cache == target.cache.get() && target.cache->entries().front().get() != entry.get()) {
    target.cache->promote(*entry);
    target.cache->reordered = true;
  }
  Ref compiled = with_code(target.function, Ref(entry->code).get());
  if (target.self != nullptr) compiled = Ref::checked(PyMethod_New(compiled.get(), target.self));
  Feed::offer(*entry, check);
  return compiled;
}

}  // namespace tripguard
