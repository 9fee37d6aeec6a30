// Steps that Dynamo's guards have no use for.
#include <vector>

#include "source/step.h"
#include "tensor/tensor.h"

namespace tripguard {
namespace {

// `function(parent, operand)`, where a route of steps leads from the scope to the operand. It is always live,
// since the operand is no part of the object that a witness is for.
class Combine : public Step {
 public:
  explicit Combine(Arguments arguments) : function_(arguments.callable(0)) {
    const Arguments route = arguments.tuple(1);
    for (size_t i = 0; i < route.size(); ++i) {
      const Arguments step = route.tuple(i);  // its kind and its arguments
      const char* kind = PyUnicode_AsUTF8(step.text(0));
      if (kind == nullptr) throw PythonError();
      route_.push_back(Step::make(kind, step.of_type(1, &PyTuple_Type)));
    }
  }
  Ref fetch(PyObject* parent, Scope& scope) const override {
    Ref operand = Ref::borrow(Py_None);
    for (const auto& step : route_) {
      operand = step->fetch(operand.get(), scope);
      if (!operand) return {};
    }
    return attempt(PyObject_CallFunctionObjArgs(function_, parent, operand.get(), nullptr));
  }

 private:
  PyObject* function_;
  std::vector<Rc<const Step>> route_;
};

// The object at this offset in a tensor's Python object, or None. The caller has proven the offset.
class TensorField : public Step {
 public:
  explicit TensorField(Arguments arguments) : offset_(arguments.bits(0)) {}
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    if (!is_tensor(parent)) return {};
    return Ref::borrow(*slot(parent) != nullptr ? *slot(parent) : Py_None);
  }
  std::optional<Seen> observe(Seen parent, Evidence& evidence) const override {
    if (!is_tensor(parent.object)) return std::nullopt;
    const Seen field = evidence.follow(slot(parent.object), evidence.typed(parent).body, Cause::tensor);
    return field.object != nullptr ? field : Seen{Py_None};
  }

 private:
  PyObject* const* slot(PyObject* tensor) const {
    return reinterpret_cast<PyObject* const*>(reinterpret_cast<const char*>(tensor) + offset_);
  }
  size_t offset_;
};

const Registration kKinds{
    maker<Combine>("combine"),
    maker<TensorField>("tensor_field"),
};

}  // namespace

}  // namespace tripguard
