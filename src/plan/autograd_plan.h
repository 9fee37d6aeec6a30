// Does the work of the `autograd.Function` that AOTAutograd makes for a graph that trains.
//
// The class and its `apply` stay, so autograd records the same node. These take the place of its two methods.
// `plans/descriptions.py` explains the fields.
#pragma once

#include "base/native_type.h"
#include "plan/parts.h"

namespace tripguard {

// Called with the context and the inputs.
class Forward {
 public:
  static constexpr const char* kName = "tripguard._core.Forward";

  explicit Forward(const Ref& description) : Forward(description, Record(description.get())) {}
  [[nodiscard]] Ref call(Call call) const;
  [[nodiscard]] std::array<PyObject*, 1> references() const { return {description_.get()}; }

 private:
  Forward(Ref description, Record record);
  void save(PyObject* context, PyObject* results) const;

  Ref description_;
  PyObject* stock_;
  PyObject* run_;
  PyObject* without_autocast_;
  PyObject* finalize_;
  PyObject* checked_;
  PyObject* unchecked_;
  PyObject* sizes_;
  PyObject* opaque_;
  std::vector<int64_t> saved_as_is_;
  std::vector<DynamicDimensions> dynamic_;
};

// Called with a list of inputs: applies the function. `Forward` leaves out checks that the guards have made,
// so it serves only the calls that come this way.
struct Apply {
  static constexpr const char* kName = "tripguard._core.Apply";
  Ref apply;
  Ref forward;

  [[nodiscard]] Ref call(Call call) const;
  [[nodiscard]] std::array<PyObject*, 2> references() const { return {apply.get(), forward.get()}; }
};

// Called with the context and a list of gradients, which it empties.
class Backward {
 public:
  static constexpr const char* kName = "tripguard._core.Backward";

  explicit Backward(const Ref& description) : Backward(description, Record(description.get())) {}
  Ref call(Call call);
  [[nodiscard]] std::array<PyObject*, 2> references() const { return {description_.get(), run_.get()}; }

 private:
  // A gradient that the graph takes, and the layout that it was compiled for.
  struct Tangent {
    explicit Tangent(Record record);
    [[nodiscard]] Ref laid_out(PyObject* gradient) const;

    int64_t position;
    bool is_static;
    std::vector<int64_t> sizes;
    std::vector<int64_t> strides;
    PyObject* coerce;
  };

  Backward(Ref description, Record record);
  [[nodiscard]] bool is_ordinary(PyObject* gradients) const;
  [[nodiscard]] Ref gather_inputs(PyObject* context, PyObject* gradients) const;
  [[nodiscard]] Ref run(PyObject* context, PyObject* inputs) const;

  Ref description_;
  Ref run_;  // null until PyTorch has compiled and run the backward graph
  PyObject* stock_;
  PyObject* prepare_;
  PyObject* without_autocast_;
  PyObject* tensor_class_;
  PyObject* is_deterministic_;
  PyObject* keeps_graph_;
  PyObject* donation_;
  PyObject* context_variables_;
  PyObject* restore_objects_;
  int64_t gradient_count_;
  std::vector<Tangent> tangents_;
};

}  // namespace tripguard
