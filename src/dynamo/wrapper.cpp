#include "dynamo/wrapper.h"

#include "base/cpython.h"
#include "cache/parameters.h"
#include "dynamo/entry_function.h"
#include "dynamo/evaluator.h"
#include "dynamo/feed.h"
#include "dynamo/host.h"
#include "dynamo/module_call.h"
#include "dynamo/replay.h"

namespace tripguard {
namespace {

// Runs the hooks, and at the end of the scope what they returned.
class Hooks : NonMovable {
 public:
  explicit Hooks(PyObject* hooks) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(hooks); ++i) {
      if (!cleanups_) cleanups_ = Pool<OwnedRefs>::lease();
      cleanups_->add(invoke(Ref::borrow(PyList_GET_ITEM(hooks, i))));
    }
  }
  ~Hooks() {
    if (!cleanups_) return;
    for (PyObject* cleanup : cleanups_->objects()) {
      if (!call_finally(cleanup)) break;
    }
  }

 private:
  Pool<OwnedRefs>::Lease cleanups_;
};

// A graph that raises can leave dispatch keys and functorch layers behind.
class DispatchState : NonMovable {
 public:
  DispatchState() = default;
  ~DispatchState() {
    if (thread_state::has_functorch_layers()) call_finally(host().pop_layers.get(), depth_.get());
    if (host().restores_keys) thread_state::set_local_keys(keys_);
  }

 private:
  Ref depth_ =
      thread_state::has_functorch_layers() ? invoke(host().layer_depth) : Ref::checked(PyLong_FromLong(0));
  LocalKeys keys_ = thread_state::local_keys();
};

// PyTorch counts the frames that run under `fullgraph`, and compiles nothing inside them. Setting a count
// of zero or more has no effect while one is running.
class FrameCount : NonMovable {
 public:
  explicit FrameCount(bool fullgraph) {
    const long prior = PyLong_AsLong(set(fullgraph ? 1 : -1).get());
    is_nested_ = prior >= 0;
    is_running_ = !is_nested_ && fullgraph;
    if (is_nested_ && !fullgraph) set(prior);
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

// `GenerationTracker.generation += 1`. CUDA graphs tell one step from the next by it.
void count_generation() {
  PyObject* tracker = host().generation_tracker.get();
  PyObject* name = TRIPGUARD_NAME("generation");
  const Py_ssize_t old = PyLong_AsSsize_t(Ref::checked(PyObject_GetAttr(tracker, name)).get());
  if (PyObject_SetAttr(tracker, name, Ref::checked(PyLong_FromSsize_t(old + 1)).get()) < 0)
    throw PythonError();
}

// Null on a miss, and where a checkpoint expects what only PyTorch's lookup can give.
Rc<FrameEntry> choose(FrameCache& cache, uint64_t frame_code, Check& check) {
  if (const auto expected = CheckpointPass::expected(frame_code)) {
    if (!*expected || (*expected)->cache != &cache) return {};
    Prefilter prefilter(check.scope());
    return (*expected)->passes(check, prefilter) ? *expected : Rc<FrameEntry>();
  }
  return cache.look_up(check);
}

// Ends a call: drops graph inputs that were not taken, raises an error that a guard kept, and runs a reset
// that was waiting.
Ref finish(Ref result) {
  Feed::withdraw();
  if (this_thread().checks_running == 0) {
    if (!result) {
      take_kept_error();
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
  if (dynamo.is_tracing()) return StepAside::tracing;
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
  const InProgress<Wrapper*> not_ours(nullptr);
  const evaluator::InPlace counting;
  return finish(call.forward(settings_.stock.get()));
}

Ref Wrapper::twin(Call call) const {
  if (settings_.function.get() != host().module_call.get() || call.positional().empty()) return {};
  Ref found = wrapper_of_class(call.arguments[0]);
  const Wrapper* inner = found ? Native<Wrapper>::from(found.get()) : nullptr;
  return inner != nullptr && inner->settings_.callback.get() == settings_.callback.get() ? found : Ref();
}

Wrapper::Target Wrapper::target(Call call) {
  Target found;
  if (settings_.function.get() == host().module_call_impl.get() && !call.positional().empty()) {
    found.callable = forward_of(call.arguments[0]);
    found.takes_first = !found.callable;
  }
  if (!found.callable) found.callable = skip_to_forward(settings_.function.get());
  PyObject* function = found.callable.get();
  if (PyMethod_Check(function)) {
    found.self = PyMethod_GET_SELF(function);
    function = PyMethod_GET_FUNCTION(function);
  }
  if (!PyFunction_Check(function)) return found;
  found.function = function;
  // Finding the entries costs more than it saves a wrapper that is made for one call.
  if (std::exchange(was_called_, true)) found.cache = cache_of(function);
  return found;
}

Rc<FrameCache> Wrapper::cache_of(PyObject* function) {
  if (!host().lookup_is_plain) return {};
  const Ref code = Ref::borrow(PyFunction_GET_CODE(function));
  const auto usable = [&](const Rc<FrameCache>& cache) {
    return cache && cache->confirmed && code.get() == PyFunction_GET_CODE(function) ? cache
                                                                                    : Rc<FrameCache>();
  };
  if (epoch_ == host().epoch) {
    for (const auto& [known, cache] : caches_) {
      if (known.get() == code.get()) return usable(cache);
    }
  }
  const uint64_t epoch = host().epoch;
  const Ref resolved = Ref::checked(PyObject_CallFunctionObjArgs(
      host().resolve.get(), code.get(), settings_.callback.get(), settings_.region.get(), nullptr));
  if (epoch != host().epoch) return {};
  const Rc<FrameCache> cache(host().unwrap_cache(resolved.get()));
  decltype(caches_) outdated;  // freeing these can run Python, so that waits until the end
  if (std::exchange(epoch_, epoch) != epoch) outdated.swap(caches_);
  caches_.emplace_back(code, cache);
  return usable(cache);
}

std::optional<Ref> Wrapper::serve(Call call) {
  const Host& dynamo = host();
  // Like PyTorch's wrapper, this restores even None: another greenlet may have set a callback meanwhile.
  const Setting compiler_off(dynamo.set_eval_frame, Py_None);
  run_deferred();
  if (const Ref inner = twin(call)) {  // it sets all that this one would, but hooks run for both
    const Hooks hooks(settings_.hooks.get());
    if (settings_.count_hook) count_generation();
    return call.forward(inner.get());
  }
  const Target found = target(call);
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

std::optional<Ref> Wrapper::enter(const Target& target, Call call) {
  const Hooks hooks(settings_.hooks.get());
  const DispatchState dispatch;
  const Rc<FrameEntry> hit = target.cache ? look_up(target, target.arguments(call)) : Rc<FrameEntry>();
  if (hit) {
    ++state.counters.direct_calls;
    if (settings_.count_hook) count_generation();
  } else {
    count(StepAside::lookup);
    if (settings_.fullgraph) return std::nullopt;
    if (settings_.count_hook) invoke(settings_.count_hook);
  }
  Ref result;
  if (!hit) {
    result = call_with_compiler(settings_.function.get(), call);
  } else if (hit->ends_the_call || settings_.fullgraph) {
    result = run(hit, target, target.arguments(call));
  } else {
    result = call_with_compiler(EntryFunction(hit, target.function, target.self).callable(),
                                target.arguments(call));
  }
  if (!result) cpython::restore_error(invoke(host().on_error, cpython::take_error().get()));
  return result;
}

Ref Wrapper::run(const Rc<FrameEntry>& entry, const Target& target, Call call) {
  return call.forward(EntryFunction(entry, target.function, target.self).callable());
}

Ref Wrapper::call_with_compiler(PyObject* function, Call call) {
  const Host& dynamo = host();
  const Setting skip_guards(dynamo.set_skip_guards, Py_False);
  const Setting region(dynamo.set_region, settings_.region.get());
  const InProgress<Wrapper*> running(this);
  const evaluator::InPlace counting;
  const Setting compiler_on(dynamo.set_eval_frame, settings_.callback.get());
  return call.forward(function);
}

std::optional<Ref> Wrapper::call_inside(PyObject* function, Call call) {
  const Host& dynamo = host();
  if (!dynamo.active || this_thread().checks_running != 0 || dynamo.has_debugger || dynamo.is_profiling()) {
    return std::nullopt;
  }
  Rc<FrameEntry> hit;
  {
    const CompilerOff compiler_off;
    // The compiler may be off already, or another may be listening.
    if (compiler_off.prior() != settings_.callback.get()) return std::nullopt;
    const Target target{.function = function, .cache = cache_of(function)};
    if (target.cache) hit = look_up(target, call);
    if (!hit) return std::nullopt;
    ++state.counters.direct_resumes;
    if (hit->ends_the_call) return run(hit, target, call);
  }
  return call.forward(EntryFunction(hit, function, nullptr).callable());
}

Rc<FrameEntry> Wrapper::look_up(const Target& target, Call call) {
  const Checking checking;
  const auto parameters = Pool<Parameters>::lease();
  const Ref code = Ref::borrow(PyFunction_GET_CODE(target.function));
  if (!parameters->bind(target.function, target.self, call)) return {};
  Scope scope(target.function, reinterpret_cast<PyCodeObject*>(code.get()), parameters->values());
  Check check(scope);
  Rc<FrameEntry> entry = choose(*target.cache, address_of(code.get()), check);
  if (!entry || !entry->code || code.get() != PyFunction_GET_CODE(target.function)) {
    target.cache->confirmed = false;
    return {};
  }
  count(check);
  if (entry->cache == target.cache.get() && target.cache->latest() != entry.get()) {
    target.cache->promote(*entry);
    target.cache->reordered = true;
  }
  CheckpointPass::note_run(entry->frame_code, entry.get());
  Feed::offer(*entry, check, true);
  return entry;
}

}  // namespace tripguard
