#include "dynamo/feed.h"

#include "dynamo/host.h"

namespace tripguard {
namespace {

// Does the work of the wrapper that keeps the compiler out of a graph, if that is what `graph` is.
Ref call_graph(PyObject* graph, std::span<PyObject* const> inputs) {
  const Host& dynamo = host();
  const Call call{inputs.data(), inputs.size(), nullptr};
  const bool known = PyFunction_Check(graph) && PyFunction_GET_CODE(graph) == dynamo.disable_code.get() &&
                     dynamo.stance_is_default() && !any_set(dynamo.tracing);
  const Ref inner = Ref::borrow(known ? free_variable(graph, TRIPGUARD_NAME("fn")) : nullptr);
  if (!inner) return call.forward(graph);
  const Setting compiler_off(dynamo.set_eval_frame, Py_None);
  return call.forward(inner.get());
}

class Inputs {
 public:
  static constexpr const char* kName = "tripguard._core.Inputs";

  Inputs(Pool<Outputs>::Lease outputs, std::shared_ptr<const Feed::Slots> fetched)
      : outputs_(std::move(outputs)), fetched_(std::move(fetched)) {}

  Ref call(Call call) {
    if (outputs_ && call.positional().empty()) return listed();
    // The frame keeps this object to its end, but the inputs only as long as the graph runs.
    const Pool<Outputs>::Lease outputs = std::move(outputs_);
    const auto given = call.positional();
    if (!outputs || given.size() != fetched_->size() + 1) raise(PyExc_TypeError, "these inputs do not fit");
    std::vector<PyObject*>& inputs = outputs->values;
    for (size_t i = 0; i < fetched_->size(); ++i) {
      if ((*fetched_)[i] > inputs.size()) raise(PyExc_TypeError, "these inputs do not fit");
      inputs.insert(inputs.begin() + (*fetched_)[i], given[i + 1]);
    }
    ++state.counters.fed_graphs;
    return call_graph(given[0], inputs);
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
  std::shared_ptr<const Feed::Slots> fetched_;
};

Pool<Outputs>::Lease take_offer(ThreadState& thread) {
  thread.ready_feed = 0;
  return Pool<Outputs>::Lease(std::exchange(thread.ready_outputs, nullptr));
}

}  // namespace

Ref Feed::call(Call /*call*/) {
  ThreadState& thread = this_thread();
  if (thread.ready_feed != id_) return Ref::borrow(Py_None);
  Pool<Outputs>::Lease outputs = take_offer(thread);
  // Functions that share their code share its entries, but each loads its inputs from its own globals.
  if (address_of(PyEval_GetGlobals()) != globals_) return Ref::borrow(Py_None);
  return Native<Inputs>::make(std::move(outputs), fetched_);
}

void Feed::offer(const FrameEntry& entry, Check& check) {
  if (entry.feed == 0) return;
  // A mode must see each float become a tensor, and at the moment that it would on stock.
  if (!entry.conversion.outputs.empty() &&
      (thread_state::function_mode_count() != 0 || thread_state::has_added_keys())) {
    return;
  }
  Pool<Outputs>::Lease outputs = check.outputs(entry.conversion);
  ThreadState& thread = this_thread();
  const Pool<Outputs>::Lease stale = take_offer(thread);
  thread.ready_outputs = outputs.release();
  thread.ready_feed = entry.feed;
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
