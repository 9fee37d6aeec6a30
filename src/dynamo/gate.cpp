#include "dynamo/gate.h"

#include "base/cpython.h"
#include "dynamo/evaluator.h"
#include "dynamo/feed.h"
#include "dynamo/host.h"
#include "dynamo/replay.h"

namespace tripguard {

Ref Gate::call(Call call) {
  const auto arguments = call.positional();
  if (arguments.size() != 1 || !PyDict_Check(arguments[0]))
    raise(PyExc_TypeError, "expected a dict of locals");
  if (has_kept_error()) return Ref::borrow(Py_False);
  Ref verdict = Ref::steal(guarded([&] { return Ref::borrow(passes(arguments[0]) ? Py_True : Py_False); }));
  if (verdict) return verdict;
  keep_error();
  return Ref::borrow(Py_False);
}

bool Gate::passes(PyObject* locals) {
  const Checking checking;
  Feed::withdraw();
  if (!host().active) return passes_while_disabled(locals);
  const Stopwatch stopwatch;
  Scope scope(locals);
  Check check(scope);
  Prefilter prefilter(scope);
  const Rc<FrameCache> cache(static_cast<FrameCache*>(entry_->cache));
  if (const Rc<FrameEntry> owed = owed_despite_strict_guards(check, prefilter)) {
    if (owed == entry_) CheckpointPass::note_run(entry_->frame_code, entry_.get());
    return owed == entry_;
  }
  const bool passes = !is_outranked(check, prefilter) && entry_->passes(check, prefilter);
  count(check);
  stopwatch.stop(entry_->meter, check, passes);
  if (cache) cache->confirmed = passes;
  if (!passes) return false;
  if (cache) cache->promote(*entry_);
  if (const auto listener = state.evaluator->entry_listener) {
    if (const Rc<const Tree> tree = entry_->tree()) listener(*tree, scope);
  }
  CheckpointPass::note_run(entry_->frame_code, entry_.get());
  if (host().lookup_is_plain && !host().is_profiling()) Feed::offer(*entry_, check, false);
  return true;
}

// A recomputation repeats its forward pass, even after a change that only strict guards see. Null otherwise.
Rc<FrameEntry> Gate::owed_despite_strict_guards(Check& check, Prefilter& prefilter) const {
  const auto expected = CheckpointPass::expected(entry_->frame_code);
  if (!expected || !*expected || (*expected)->passes(check, prefilter)) return {};
  const Ref suits_stock = (*expected)->suits_stock;
  check.scope().set_torch_function_off(false);
  const bool is_owed = suits_stock && invoke(suits_stock, check.scope().locals()).get() == Py_True;
  return is_owed ? *expected : Rc<FrameEntry>();
}

// Whether another entry should have the call. Then this one declines, and PyTorch gets to the other later.
bool Gate::is_outranked(Check& check, Prefilter& prefilter) const {
  if (const auto expected = CheckpointPass::expected(entry_->frame_code)) {
    if (*expected == entry_) return false;
    if (!*expected || (*expected)->passes(check, prefilter)) return true;
  }
  // Direct calls reorder only the engine's list, so PyTorch may be asking in an outdated order.
  const Rc<FrameCache> cache(static_cast<FrameCache*>(entry_->cache));
  return cache && cache->reordered && host().lookup_is_plain && cache->find(check, entry_.get());
}

// PyTorch's own tree has the say, but it is slow with the strict guards in it. So a call that the engine
// passes is spared that, unless a dispatch mode may be at work: no patch tells the engine of those any more.
bool Gate::passes_while_disabled(PyObject* locals) const {
  if (!thread_state::has_added_keys() && !this_thread().modes_visible) {
    Scope scope(locals);
    Check check(scope);
    Prefilter prefilter(scope);
    if (entry_->passes(check, prefilter)) return true;
  }
  const Ref oracle = entry_->oracle;
  return oracle && attempt_truth(call_stock_check(oracle.get(), locals));
}

Ref MissHook::call(Call call) {
  if (Py_IsInitialized() == 0) return call.forward(original_.get());
  Feed::withdraw();
  raise_kept_error();
  if (this_thread().connection != host().connection) catch_up(this_thread());
  // Under most dispatch modes every frame comes here, and Dynamo passes over each.
  if (thread_state::has_added_keys() && invoke(is_passed_over_).get() == Py_True) {
    return call.forward(original_.get());
  }
  if (call.positional().size() < 2) raise(PyExc_TypeError, "expected a frame");
  const auto field = [&](PyObject* name) {
    return Ref::checked(PyObject_GetAttr(call.positional()[1], name));
  };
  const Ref code = field(TRIPGUARD_NAME("f_code"));
  const Ref globals = field(TRIPGUARD_NAME("f_globals"));
  const InProgress<MissedFrame> frame({code.get(), globals.get()});
  Ref answer = Ref::checked(call.forward(before_.get()).release());
  if (PyCallable_Check(answer.get()) == 0) return answer;
  const Ref outcome = [&] {
    const InProgress<MissedFrame> compiling({code.get(), globals.get(), true});
    const evaluator::DynamoAside quicker;
    return call.forward(original_.get());
  }();
  Ref error = outcome ? Ref::borrow(Py_None) : cpython::take_error();
  Ref result = Ref::checked(
      PyObject_CallFunctionObjArgs(answer.get(), outcome ? outcome.get() : Py_None, error.get(), nullptr));
  if (outcome || result.get() != Py_None) return result;
  cpython::restore_error(std::move(error));
  return {};
}

Ref EagerWhileChecking::call(Call call) const {
  const auto arguments = call.positional();
  // Each call of a function under `torch.compiler.disable` asks this, and we know the answer.
  const bool stays_off =
      arguments.size() == 1 && arguments[0] == Py_None && host().disable_code && host().stance_is_default();
  return stays_off || this_thread().checks_running != 0 ? Ref::borrow(Py_None) : call.forward(original.get());
}

void AssignmentHook::assign(PyObject* instance, PyObject* value) noexcept {
  if (Py_IsInitialized() == 0) return;
  Ref in_flight = PyErr_Occurred() != nullptr ? cpython::take_error() : Ref();
  const Ref result = Ref::steal(guarded([&] {
    const CompilerOff compiler_off;
    const std::array arguments = {instance, value == nullptr ? Py_None : value};
    return call({arguments.data(), arguments.size(), nullptr});
  }));
  if (PyErr_Occurred() != nullptr) PyErr_WriteUnraisable(function_.get());
  if (in_flight) cpython::restore_error(std::move(in_flight));
}

}  // namespace tripguard
