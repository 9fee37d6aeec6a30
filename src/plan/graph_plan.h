// Does the work of AOTAutograd's run-time wrapper: all that surrounds one call of a compiled graph.
#pragma once

#include "base/native_type.h"
#include "plan/parts.h"

namespace tripguard {

// It is called with the graph's inputs, which the caller keeps alive. `GraphPlan` in `plans/descriptions.py`
// explains the fields.
class GraphPlan {
 public:
  static constexpr const char* kName = "tripguard._core.GraphPlan";

  explicit GraphPlan(const Ref& description) : GraphPlan(description, Record(description.get())) {}
  [[nodiscard]] Ref call(Call call) const;
  [[nodiscard]] std::array<PyObject*, 1> references() const { return {description_.get()}; }

 private:
  using Inputs = std::span<PyObject* const>;

  // How one result is made, where some are views or inputs.
  struct Output {
    explicit Output(Record record);
    [[nodiscard]] Ref make(Inputs inputs, PyObject* results, int64_t position) const;
    [[nodiscard]] Ref view_of(PyObject* base, PyObject* like) const;

    int64_t input;   // the base among the inputs, or -1
    int64_t result;  // the base among the graph's results, or -1
    bool is_view;
    bool requires_grad;
    PyObject* replay;
    PyObject* steps;
    PyObject* regenerate;
    PyObject* box;
  };

  GraphPlan(Ref description, Record record);
  void bump_versions(Inputs inputs) const;
  [[nodiscard]] Ref run_for_training(Inputs inputs) const;
  [[nodiscard]] Ref finish(Inputs inputs, Ref results) const;

  Ref description_;
  PyObject* stock_;
  PyObject* run_;
  PyObject* own_inputs_;
  PyObject* without_autocast_;
  PyObject* increment_version_;
  PyObject* is_view_replay_enabled_;
  PyObject* set_view_replay_enabled_;
  PyObject* write_back_;
  PyObject* final_grad_mode_;
  bool is_training_;
  bool is_whole_;
  uint64_t versioned_key_;
  int64_t input_count_;
  int64_t result_count_;
  int64_t written_back_;
  std::vector<int64_t> written_;
  std::vector<int64_t> detached_;
  std::vector<Output> outputs_;
  std::vector<DynamicDimensions> dynamic_;
};

// Calls what it is given, and counts that PyTorch's wrappers ran.
struct Unplanned {
  static constexpr const char* kName = "tripguard._core.Unplanned";
  Ref stock;

  [[nodiscard]] Ref call(Call call) const {
    count(StepAside::wrappers);
    return call.forward(stock.get());
  }
  [[nodiscard]] std::array<PyObject*, 1> references() const { return {stock.get()}; }
};

}  // namespace tripguard
