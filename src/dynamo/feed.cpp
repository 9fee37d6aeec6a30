#include "dynamo/feed.h"

#include "dynamo/host.h"

namespace tripguard {
namespace {

// A graph that is called less often than this is not worth a plan. PyTorch's wrappers also use the first call
// to check custom operators and to tune kernels.
constexpr uint64_t kCallsBeforePlan = 3;

// What to call in place of `inner`, which the wrapper `graph` would call. The wrapper owns the answer, so
// that the plan lives just as long as the graph does.
Ref plan_of(PyObject* graph, PyObject* inner, Feed::Shared& feed) {
  if (!host().make_plan || ++feed.calls < kCallsBeforePlan) return Ref::borrow(inner);
  const Ref attributes = Ref::checked(PyObject_GenericGetDict(graph, nullptr));
  PyObject* name = TRIPGUARD_NAME("_tripguard_plan");
  if (PyObject* known = feed.plan.find(attributes.get(), name)) return Ref::borrow(known);
  // Until the plan is ready, other threads use PyTorch's wrappers and make no second one.
  if (PyDict_SetItem(attributes.get(), name, inner) < 0) throw PythonError();
  Ref made =
      Ref::checked(PyObject_CallFunctionObjArgs(host().make_plan.get(), inner, feed.notes.get(), nullptr));
  if (PyDict_SetItem(attributes.get(), name, made.get()) < 0) throw PythonError();
  return made;
}

// Does the work of the wrapper that keeps the compiler out of a graph, if that is what `graph` is.
// After a direct lookup it is known already that no stance or tracer is active.
Ref call_graph(PyObject* graph, std::span<PyObject* const> inputs, Feed::Shared& feed, bool is_direct) {
  const Host& dynamo = host();
  const Call call{inputs.data(), inputs.size(), nullptr};
  const bool known = PyFunction_Check(graph) && PyFunction_GET_CODE(graph) == dynamo.disable_code.get() &&
                     (is_direct || (dynamo.stance_is_default() && !dynamo.is_tracing()));
  const Ref inner = Ref::borrow(known ? free_variable(graph, TRIPGUARD_NAME("fn")) : nullptr);
  if (!inner) return call.forward(graph);
  const CompilerOff compiler_off;
  return call.forward(plan_of(graph, inner.get(), feed).get());
}

class Inputs {
 public:
  static constexpr const char* kName = "tripguard._core.Inputs";

  Inputs(Pool<Outputs>::Lease outputs, Rc<Feed::Shared> feed, bool is_direct)
      : outputs_(std::move(outputs)), feed_(std::move(feed)), is_direct_(is_direct) {}

  Ref call(Call call) {
    if (outputs_ && call.positional().empty()) return listed();
    // The frame keeps this object to its end, but the inputs only as long as the graph runs.
    const Pool<Outputs>::Lease outputs = std::move(outputs_);
    const auto given = call.positional();
    const std::vector<uint32_t>& fetched = feed_->fetched;
    if (!outputs || given.size() != fetched.size() + 1) raise(PyExc_TypeError, "these inputs do not fit");
    std::vector<PyObject*>& inputs = outputs->values;
    for (size_t i = 0; i < fetched.size(); ++i) {
      if (fetched[i] > inputs.size()) raise(PyExc_TypeError, "these inputs do not fit");
      inputs.insert(inputs.begin() + fetched[i], given[i + 1]);
    }
    ++state.counters.fed_graphs;
    return call_graph(given[0], inputs, *feed_, is_direct_);
  }

  [[nodiscard]] static std::array<PyObject*, 0> references() { return {}; }

 private:
  [[nodiscard]] Ref listed() const {
    Ref list = Ref::checked(PyList_New(0));
    for (PyObject* value : outputs_->values) {
      if (PyList_Append(list.get(), value) < 0) throw PythonError();
    }
    return list;
  }

  Pool<Outputs>::Lease outputs_;
  Rc<Feed::Shared> feed_;
  bool is_direct_;
};

Pool<Outputs>::Lease take_offer(ThreadState& thread) {
  thread.ready_feed = 0;
  return Pool<Outputs>::Lease(std::exchange(thread.ready_outputs, nullptr));
}

}  // namespace

Ref Feed::call(Call /*call*/) {
  ThreadState& thread = this_thread();
  if (thread.ready_feed != id_ || thread.ready_stack != cpython::current_stack()) return Ref::borrow(Py_None);
  Pool<Outputs>::Lease outputs = take_offer(thread);
  // Functions that share their code share its entries, but each loads its inputs from its own globals.
  if (address_of(PyEval_GetGlobals()) != globals_) return Ref::borrow(Py_None);
  return Native<Inputs>::make(std::move(outputs), shared_, thread.ready_is_direct);
}

void Feed::offer(const FrameEntry& entry, Check& check, bool is_direct) {
  if (!entry.feed) return;
  // A mode must see each float become a tensor, and at the moment that it would on stock.
  if (!entry.conversion.outputs.empty() &&
      (thread_state::function_mode_count() != 0 || thread_state::has_added_keys())) {
    return;
  }
  const uint64_t id = Native<Feed>::from(entry.feed.get())->id_;
  Pool<Outputs>::Lease outputs = check.outputs(entry.conversion);
  ThreadState& thread = this_thread();
  const Pool<Outputs>::Lease stale = take_offer(thread);
  thread.ready_outputs = outputs.release();
  thread.ready_feed = id;
  thread.ready_stack = cpython::current_stack();
  thread.ready_is_direct = is_direct;
}

void Feed::withdraw() { take_offer(this_thread()); }

PyObject* free_variable(PyObject* function, PyObject* name) {
  const auto* code = reinterpret_cast<PyCodeObject*>(PyFunction_GET_CODE(function));
  const int first = code->co_nlocalsplus - code->co_nfreevars;
  for (int i = 0; i < code->co_nfreevars; ++i) {
    if (PyTuple_GET_ITEM(code->co_localsplusnames, first + i) == name) {
      return PyCell_GET(PyTuple_GET_ITEM(PyFunction_GET_CLOSURE(function), i));
    }
  }
  return nullptr;
}

}  // namespace tripguard
