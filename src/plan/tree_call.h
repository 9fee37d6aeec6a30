// Does the work of PyTorch's CUDA graph trees for a call that replays a graph which is already recorded.
//
// PyTorch's objects stay the only record of the trees: each call reads them afresh, and writes to them what
// PyTorch would. So any call may go to PyTorch instead, as do those that warm up, record or run eagerly.
#pragma once

#include "plan/recording.h"

namespace tripguard {

// One function of a `CUDAGraphTreeManager`: a graph, for one thread and one set of dynamic sizes.
// `TreeFunction` in `plans/descriptions.py` explains the fields.
class TreeFunction {
 public:
  static constexpr const char* kName = "tripguard._core.TreeFunction";

  explicit TreeFunction(const Ref& description) : TreeFunction(description, Record(description.get())) {}
  static Ref call(Call /*call*/) { raise(PyExc_TypeError, "a function is run by its tree"); }
  [[nodiscard]] std::array<PyObject*, 1> references() const { return {description_.get()}; }

  // Null, with the inputs untouched, if the call is left to PyTorch.
  [[nodiscard]] Ref run(Trees& trees, PyObject* inputs) const;

 private:
  // An attribute of the manager.
  class Field {
   public:
    Field(Record record, PyObject* name) : fields_(record.required("fields")), name_(name) {}
    // Borrowed, or null.
    [[nodiscard]] PyObject* get() const { return lookup_.find(fields_, name_); }
    void set(PyObject* value) const;

   private:
    PyObject* fields_;
    PyObject* name_;
    cpython::RepeatedLookup lookup_;
  };

  TreeFunction(Ref description, Record record);
  [[nodiscard]] bool is_steady(const Trees& trees) const;
  [[nodiscard]] bool are_aligned(const Search& search) const;
  // The node to replay, or null.
  [[nodiscard]] Ref choose(Search& search) const;
  // Looks among the nodes that follow `parent`, or among the roots if that is null.
  Answer find_child(const Recording* parent, Search& search, Ref& found) const;
  [[nodiscard]] bool can_start_new_generation(const Trees& trees) const;

  Ref description_;
  Key id_;
  Key no_parent_{Py_None};
  PyObject* own_mode_;
  PyObject* own_compile_id_;
  PyObject* warm_functions_;
  PyObject* eager_edges_;
  PyObject* rerecordings_;
  std::vector<int64_t> aligned_;
  Field graph_;
  Field roots_;
  Field clones_outputs_;
  Field current_node_;
  Field path_state_;
  Field generation_;
  Field awaits_backward_;
  Field mode_;
  Field compile_id_;
};

// Stands in for the function that `cudagraphify` returns, and is called with a list of inputs. `TreeCall` in
// `plans/descriptions.py` explains the fields.
class TreeCall {
 public:
  static constexpr const char* kName = "tripguard._core.TreeCall";

  explicit TreeCall(const Ref& description) : TreeCall(description, Record(description.get())) {}
  [[nodiscard]] Ref call(Call call) const;
  [[nodiscard]] std::array<PyObject*, 1> references() const { return {description_.get()}; }

 private:
  TreeCall(Ref description, Record record);
  // What PyTorch would call for this thread and these sizes. Null if it has yet to make that.
  [[nodiscard]] Ref function_for(PyObject* inputs) const;

  Ref description_;
  Trees* trees_;
  PyObject* stock_;
  PyObject* per_thread_;
};

}  // namespace tripguard
