#include "plan/autograd_plan.h"

#include <algorithm>

#include "base/cpython.h"
#include "tensor/tensor.h"

namespace tripguard {
namespace {

void set(PyObject* object, PyObject* name, const Ref& value) {
  if (PyObject_SetAttr(object, name, value.get()) < 0) throw PythonError();
}

Ref part_of(PyObject* list, PyObject* slice) { return Ref::checked(PyObject_GetItem(list, slice)); }

void extend(PyObject* list, const Ref& items) {
  if (PyList_SetSlice(list, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, items.get()) < 0) throw PythonError();
}

bool is_true(PyObject* function) { return Ref::checked(PyObject_CallNoArgs(function)).get() == Py_True; }

// Runs the scope in a `contextvars.Context`, unless that is None.
class InContext : NonMovable {
 public:
  explicit InContext(Ref context) : context_(context.get() == Py_None ? Ref() : std::move(context)) {
    if (context_ && PyContext_Enter(context_.get()) < 0) throw PythonError();
  }
  ~InContext() {
    if (context_) PyContext_Exit(context_.get());
  }

 private:
  Ref context_;
};

}  // namespace

Forward::Forward(Ref description, Record record)
    : description_(std::move(description)),
      stock_(record.required("stock")),
      run_(record.required("run")),
      without_autocast_(record.object("without_autocast")),
      finalize_(record.required("finalize")),
      checked_(record.required("checked")),
      unchecked_(record.required("unchecked")),
      sizes_(record.required("sizes")),
      opaque_(record.required("opaque")),
      saved_as_is_(record.integers("saved_as_is")),
      dynamic_(record.records<DynamicDimensions>("dynamic")) {}

Ref Forward::call(Call call) const {
  const auto arguments = call.positional();
  if (std::exchange(this_thread().expected_forward, nullptr) != this || arguments.empty()) {
    return call.forward(stock_);
  }
  const Ref results = as_list(call_boxed(run_, list_of(arguments.subspan(1)).get(), without_autocast_));
  save(arguments[0], results.get());
  return Ref::steal(PyObject_CallFunctionObjArgs(finalize_, arguments[0], results.get(), nullptr));
}

void Forward::save(PyObject* context, PyObject* results) const {
  const Ref saved = part_of(results, checked_);
  const Py_ssize_t checked = PyList_GET_SIZE(saved.get());
  extend(saved.get(), part_of(results, unchecked_));
  // A view that is saved as it is would keep its base's history alive.
  for (int64_t index = 0; index < PyList_GET_SIZE(saved.get()); ++index) {
    if (std::ranges::binary_search(saved_as_is_, index)) continue;
    PyObject* tensor = item_at(saved.get(), index);
    if (call_method(tensor, TRIPGUARD_NAME("_is_view")).get() == Py_True) {
      replace_item(saved.get(), index, call_method(tensor, TRIPGUARD_NAME("detach")));
    }
  }
  for (const DynamicDimensions& dimensions : dynamic_) dimensions.mark(saved.get());
  set(context, TRIPGUARD_NAME("to_save"),
      tuple_of({PySequence_Fast_ITEMS(saved.get()), static_cast<size_t>(checked)}));
  set(context, TRIPGUARD_NAME("_tensors_no_vc_check"),
      Ref::checked(PyList_GetSlice(saved.get(), checked, PY_SSIZE_T_MAX)));
  set(context, TRIPGUARD_NAME("symints"), part_of(results, sizes_));
  set(context, TRIPGUARD_NAME("opaque_objects"), part_of(results, opaque_));
}

Ref Apply::call(Call call) const {
  const auto arguments = call.positional();
  if (arguments.size() != 1) raise(PyExc_TypeError, "expected a list of inputs");
  const Ref inputs = Ref::checked(PySequence_Tuple(arguments[0]));
  this_thread().expected_forward = Native<Forward>::from(forward.get());
  Ref result = Ref::steal(PyObject_Call(apply.get(), inputs.get(), nullptr));
  this_thread().expected_forward = nullptr;
  return result;
}

Backward::Tangent::Tangent(Record record)
    : position(record.integer("position")),
      is_static(record.flag("is_static")),
      sizes(record.integers("sizes")),
      strides(record.integers("strides")),
      coerce(record.required("coerce")) {}

Ref Backward::Tangent::laid_out(PyObject* gradient) const {
  const TensorView tensor(gradient);
  const auto fits = [&](const int64_t* actual, const std::vector<int64_t>& wanted) {
    return std::ranges::equal(std::span(actual, static_cast<size_t>(tensor.rank())), wanted);
  };
  if (gradient == Py_None ||
      (is_static && tensor.is_plain() && fits(tensor.sizes(), sizes) && fits(tensor.strides(), strides))) {
    return Ref::borrow(gradient);
  }
  return Ref::checked(PyObject_CallOneArg(coerce, gradient));
}

Backward::Backward(Ref description, Record record)
    : description_(std::move(description)),
      stock_(record.required("stock")),
      prepare_(record.required("prepare")),
      without_autocast_(record.object("without_autocast")),
      tensor_class_(record.required("tensor_class")),
      is_deterministic_(record.object("is_deterministic")),
      keeps_graph_(record.required("keeps_graph")),
      donation_(record.required("donation")),
      context_variables_(record.required("context_variables")),
      restore_objects_(record.required("restore_objects")),
      gradient_count_(record.integer("gradient_count")),
      tangents_(record.records<Tangent>("tangents")) {}

// All else is left to PyTorch's method, which has the errors for much of it. This has no side effects.
bool Backward::is_ordinary(PyObject* gradients) const {
  if (!PyList_CheckExact(gradients) || PyList_GET_SIZE(gradients) != gradient_count_ ||
      thread_state::is_grad_enabled() || thread_state::has_functorch_layers() ||
      thread_state::function_mode_count() != 0 ||
      (is_deterministic_ != nullptr && is_true(is_deterministic_))) {
    return false;
  }
  if (is_true(keeps_graph_)) {  // saved tensors that were donated to the graph cannot be used twice
    const Ref donated = attribute_of(donation_, TRIPGUARD_NAME("bw_donated_idxs"));
    if (!PyList_CheckExact(donated.get()) || PyList_GET_SIZE(donated.get()) != 0) return false;
  }
  return std::ranges::all_of(tangents_, [&](const Tangent& tangent) {
    PyObject* gradient = item_at(gradients, tangent.position);
    return gradient == Py_None || Py_IS_TYPE(gradient, as_type(tensor_class_));
  });
}

Ref Backward::call(Call call) {
  const auto arguments = call.positional();
  const Host& dynamo = host();
  if (Py_IsInitialized() == 0 || !dynamo.active || arguments.size() != 2 || dynamo.is_profiling() ||
      dynamo.is_tracing() || !dynamo.stance_is_default()) {
    return call.forward(stock_);
  }
  if (!run_) {
    Ref result = call.forward(stock_);
    if (!result) return result;
    const CompilerOff compiler_off;
    Ref prepared = Ref::checked(PyObject_CallNoArgs(prepare_));
    if (!run_ && prepared.get() != Py_None) run_ = std::move(prepared);
    return result;
  }
  if (!is_ordinary(arguments[1])) {
    count(StepAside::wrappers);
    return call.forward(stock_);
  }
  ++state.counters.planned_backwards;
  return run(arguments[0], gather_inputs(arguments[0], arguments[1]).get());
}

// The list is the only owner that we leave, so that the graph can free each input after its last use.
Ref Backward::gather_inputs(PyObject* context, PyObject* gradients) const {
  Ref inputs = Ref::checked(PySequence_List(attribute_of(context, TRIPGUARD_NAME("symints")).get()));
  for (PyObject* name : {TRIPGUARD_NAME("saved_tensors"), TRIPGUARD_NAME("_tensors_no_vc_check"),
                         TRIPGUARD_NAME("opaque_objects")}) {
    extend(inputs.get(), attribute_of(context, name));
  }
  int64_t index = PyList_GET_SIZE(inputs.get());
  for (const Tangent& tangent : tangents_) {
    if (PyList_Append(inputs.get(), item_at(gradients, tangent.position)) < 0) throw PythonError();
  }
  if (PyList_SetSlice(gradients, 0, PY_SSIZE_T_MAX, nullptr) < 0) throw PythonError();
  for (const Tangent& tangent : tangents_) {
    replace_item(inputs.get(), index, tangent.laid_out(item_at(inputs.get(), index)));
    ++index;
  }
  return inputs;
}

Ref Backward::run(PyObject* context, PyObject* inputs) const {
  const CompilerOff
      compiler_off;  // only now, since PyTorch lets Dynamo see the hooks that unpack saved tensors
  const InContext callers_variables(Ref::checked(PyObject_CallNoArgs(context_variables_)));
  call_method(context, TRIPGUARD_NAME("maybe_clear_saved_tensors"));
  PyObject* found = nullptr;
  if (cpython::optional_attribute(context, TRIPGUARD_NAME("_external_objects"), &found) < 0)
    throw PythonError();
  const Ref objects = Ref::steal(found);
  if (objects && PyObject_IsTrue(objects.get()) != 0) {
    Ref::checked(PyObject_CallOneArg(restore_objects_, objects.get()));
  }
  return Ref::checked(PyList_AsTuple(as_list(call_boxed(run_.get(), inputs, without_autocast_)).get()));
}

}  // namespace tripguard
