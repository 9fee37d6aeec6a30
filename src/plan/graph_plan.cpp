#include "plan/graph_plan.h"

#include <algorithm>

#include "tensor/tensor.h"

namespace tripguard {
namespace {

// While this lives, each view remembers how it was made, which autograd needs for the graph's results.
class ViewReplay : NonMovable {
 public:
  ViewReplay(PyObject* get, PyObject* set) {
    if (Ref::checked(PyObject_CallNoArgs(get)).get() == Py_True) return;
    Ref::checked(PyObject_CallOneArg(set, Py_True));
    restore_ = set;
  }
  ~ViewReplay() {
    if (restore_ != nullptr) call_finally(restore_, Py_False);
  }

 private:
  PyObject* restore_ = nullptr;
};

// An autograd function returns a view inside a `box`, so that autograd does not see it.
Ref unboxed(PyObject* value, PyObject* box) {
  if (box == nullptr || !Py_IS_TYPE(value, as_type(box))) return Ref::borrow(value);
  return Ref::checked(PyObject_GetAttr(value, TRIPGUARD_NAME("alias")));
}

bool same_sizes(const TensorView& first, const TensorView& second) {
  return first.is_plain() && second.is_plain() &&
         std::equal(first.sizes(), first.sizes() + first.rank(), second.sizes(),
                    second.sizes() + second.rank());
}

}  // namespace

GraphPlan::Output::Output(Record record)
    : input(record.integer("input")),
      result(record.integer("result")),
      is_view(record.object("regenerate") != nullptr),
      requires_grad(record.flag("requires_grad")),
      replay(record.object("replay")),
      steps(record.object("steps")),
      regenerate(record.object("regenerate")),
      box(record.object("box")) {}

Ref GraphPlan::Output::make(Inputs inputs, PyObject* results, int64_t position) const {
  if (!is_view) return Ref::borrow(input >= 0 ? inputs[input] : item_at(results, position));
  const Ref base = input >= 0 ? Ref::borrow(inputs[input]) : unboxed(item_at(results, result), box);
  return view_of(base.get(), unboxed(item_at(results, position), box).get());
}

// The graph gives a tensor `like` the view. The real one is made from its base, so that the two are linked.
Ref GraphPlan::Output::view_of(PyObject* base, PyObject* like) const {
  // A subclass would see each property that PyTorch's function reads.
  if (replay != nullptr && Py_IS_TYPE(base, Py_TYPE(like)) && Py_TYPE(base)->tp_base == state.tensors.base) {
    Ref view = Ref::checked(PyObject_CallFunctionObjArgs(replay, base, steps, nullptr));
    if (same_sizes(TensorView(view.get()), TensorView(like))) {
      const bool base_requires_grad =
          Ref::checked(PyObject_GetAttr(base, TRIPGUARD_NAME("requires_grad"))).get() == Py_True;
      if (base_requires_grad == requires_grad) return view;
      return call_method(view.get(),
                         requires_grad ? TRIPGUARD_NAME("requires_grad_") : TRIPGUARD_NAME("detach"));
    }
  }
  return Ref::checked(PyObject_CallFunctionObjArgs(regenerate, base, like, nullptr));
}

GraphPlan::GraphPlan(Ref description, Record record)
    : description_(std::move(description)),
      stock_(record.required("stock")),
      run_(record.required("run")),
      own_inputs_(record.required("own_inputs")),
      without_autocast_(record.object("without_autocast")),
      increment_version_(record.required("increment_version")),
      is_view_replay_enabled_(record.required("is_view_replay_enabled")),
      set_view_replay_enabled_(record.required("set_view_replay_enabled")),
      write_back_(record.object("write_back")),
      final_grad_mode_(record.object("final_grad_mode")),
      is_training_(record.flag("is_training")),
      is_whole_(record.flag("is_whole")),
      versioned_key_(static_cast<uint64_t>(record.integer("versioned_key"))),
      input_count_(record.integer("input_count")),
      result_count_(record.integer("result_count")),
      written_back_(record.integer("written_back")),
      written_(record.integers("written")),
      detached_(record.integers("detached")),
      outputs_(record.records<Output>("outputs")),
      dynamic_(record.records<DynamicDimensions>("dynamic")) {
  const auto is_input = [&](int64_t index) { return index >= 0 && index < input_count_; };
  if (!PyList_Check(own_inputs_) || !std::ranges::all_of(written_, is_input) ||
      !std::ranges::all_of(outputs_, [&](const Output& it) { return it.input < input_count_; })) {
    raise(PyExc_ValueError, "the plan names an input that the graph lacks");
  }
}

Ref GraphPlan::call(Call call) const {
  Inputs inputs = call.positional();
  // A function mode would see some of what PyTorch's wrapper reads and sets.
  if (call.names != nullptr || PyList_GET_SIZE(own_inputs_) + std::ssize(inputs) != input_count_ ||
      thread_state::function_mode_count() != 0) {
    count(StepAside::wrappers);
    return call.forward(stock_);
  }
  Ref all;
  if (PyList_GET_SIZE(own_inputs_) != 0) {
    all = Ref::checked(PySequence_Concat(own_inputs_, list_of(inputs).get()));
    inputs = {PySequence_Fast_ITEMS(all.get()), static_cast<size_t>(input_count_)};
  }
  ++state.counters.planned_graphs;
  if (!is_whole_) count(StepAside::wrappers);
  if (!written_.empty()) bump_versions(inputs);
  Ref results;
  {
    const GradMode grad_mode(is_training_);
    results =
        is_training_ ? run_for_training(inputs) : call_boxed(run_, list_of(inputs).get(), without_autocast_);
  }
  // Dynamo's bytecode only takes the results out, so a tuple does as well as the list that PyTorch makes of
  // it.
  const bool is_finished = write_back_ == nullptr && outputs_.empty() && dynamic_.empty() &&
                           final_grad_mode_ == nullptr && PyTuple_CheckExact(results.get()) &&
                           PyTuple_GET_SIZE(results.get()) == result_count_;
  return is_finished ? std::move(results) : finish(inputs, as_list(std::move(results)));
}

void GraphPlan::bump_versions(Inputs inputs) const {
  for (const int64_t index : written_) {
    const TensorView tensor(inputs[index]);
    if (tensor && (tensor.keys() & versioned_key_) != 0) {
      tensor.bump_version();
    } else {
      Ref::checked(PyObject_CallOneArg(increment_version_, tuple_of(inputs.subspan(index, 1)).get()));
    }
  }
}

Ref GraphPlan::run_for_training(Inputs inputs) const {
  const Ref given = list_of(inputs);
  for (const int64_t index : detached_) {
    PyObject* input = item_at(given.get(), index);
    if (is_tensor(input)) replace_item(given.get(), index, call_method(input, TRIPGUARD_NAME("detach")));
  }
  const ViewReplay view_replay(is_view_replay_enabled_, set_view_replay_enabled_);
  return call_boxed(run_, given.get(), without_autocast_);
}

Ref GraphPlan::finish(Inputs inputs, Ref results) const {
  if (PyList_GET_SIZE(results.get()) != result_count_) {
    PyErr_Format(PyExc_AssertionError, "expected %zd outputs, got %zd",
                 static_cast<Py_ssize_t>(result_count_), PyList_GET_SIZE(results.get()));
    throw PythonError();
  }
  if (write_back_ != nullptr) {
    const Ref values = Ref::checked(PyList_GetSlice(results.get(), 0, written_back_));
    results = Ref::checked(PyList_GetSlice(results.get(), written_back_, result_count_));
    Ref::checked(PyObject_CallFunctionObjArgs(write_back_, tuple_of(inputs).get(), values.get(), nullptr));
  }
  if (!outputs_.empty()) {
    Ref made = Ref::checked(PyList_New(0));
    for (int64_t i = 0; i < std::ssize(outputs_); ++i) {
      if (PyList_Append(made.get(), outputs_[i].make(inputs, results.get(), i).get()) < 0)
        throw PythonError();
    }
    results = std::move(made);
  }
  for (const DynamicDimensions& dimensions : dynamic_) dimensions.mark(results.get());
  if (final_grad_mode_ != nullptr) thread_state::set_grad_enabled(final_grad_mode_ == Py_True);
  return results;
}

}  // namespace tripguard
