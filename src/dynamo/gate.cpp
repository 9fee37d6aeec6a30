#include "dynamo/gate.h"

#include "base/cpython.h"
#include "dynamo/feed.h"
#include "dynamo/host.h"

namespace tripguard {

Ref Gate::call(Call call) {
  const auto arguments = call.positional();
  if (arguments.size() != 1 || !PyDict_Check(arguments[0]))
    raise(PyExc_TypeError, "expected a dict of locals");
  if (this_thread().pending_error != nullptr) return Ref::borrow(Py_False);
  Ref verdict = Ref::steal(guarded([&] { return Ref::borrow(passes(arguments[0]) ? Py_True : Py_False); }));
  if (verdict) return verdict;
  keep_error();
  return Ref::borrow(Py_False);
}

bool Gate::passes(PyObject* locals) {
  const Checking checking;
  Feed::withdraw();
  if (!host().active) {
    const Ref oracle = entry_->oracle;
    return oracle && attempt_truth(call_stock_check(oracle.get(), locals));
  }
  const Stopwatch stopwatch;
  Scope scope(locals);
  Check check(scope);
  Prefilter prefilter(scope);
  const Rc<FrameCache> cache(static_cast<FrameCache*>(entry_->cache));
  // Direct calls reorder only the engine's list, so PyTorch may be asking in an outdated order. If an entry
  // that was used more recently also fits, this one declines, and PyTorch gets to the other later.
  const bool outranked =
      cache && cache->reordered && host().lookup_is_plain && cache->find(check, entry_.get());
  const bool passes = !outranked && entry_->passes(check, prefilter);
  count(check);
  stopwatch.stop(entry_->meter, check, passes);
  if (cache) cache->confirmed = passes;
  if (!passes) return false;
  if (cache) cache->promote(*entry_);
  if (host().lookup_is_plain && !host().is_profiling()) Feed::offer(*entry_, check, false);
  return true;
}

Ref MissHook::call(Call call) {
  if (Py_IsInitialized() == 0) return call.forward(original_.get());
  Feed::withdraw();
  raise_kept_error();
  if (this_thread().connection != host().connection) catch_up(this_thread());
  if (call.positional().size() < 2) raise(PyExc_TypeError, "expected a frame");
  const auto field = [&](PyObject* name) {
    return Ref::checked(PyObject_GetAttr(call.positional()[1], name));
  };
  const Ref code = field(TRIPGUARD_NAME("f_code"));
  const Ref globals = field(TRIPGUARD_NAME("f_globals"));
  const ForFrame frame(code.get(), globals.get());
  Ref answer = Ref::checked(call.forward(before_.get()).release());
  if (PyCallable_Check(answer.get()) == 0) return answer;
  ++this_thread().misses_served;
  const Ref outcome = call.forward(original_.get());
  --this_thread().misses_served;
  Ref error = outcome ? Ref::borrow(Py_None) : cpython::take_error();
  Ref result = Ref::checked(
      PyObject_CallFunctionObjArgs(answer.get(), outcome ? outcome.get() : Py_None, error.get(), nullptr));
  if (outcome || result.get() != Py_None) return result;
  cpython::restore_error(std::move(error));
  return {};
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
