// Moves a graph's inputs from the list that it is given to the list that its first partition takes.
#pragma once

#include <algorithm>

#include "base/native_type.h"
#include "plan/parts.h"

namespace tripguard {

// It is called with a list, which it empties. It gives a tuple: the new list, and then each input that is
// kept. `Regrouping` in `plans/descriptions.py` explains the fields.
class Regrouping {
 public:
  static constexpr const char* kName = "tripguard._core.Regrouping";

  explicit Regrouping(const Ref& description) : Regrouping(Record(description.get())) {}
  [[nodiscard]] static std::array<PyObject*, 0> references() { return {}; }

  [[nodiscard]] Ref call(Call call) const {
    const auto arguments = call.positional();
    // These come first, since allocating can run a finaliser.
    const Ref passed = Ref::checked(PyList_New(std::ssize(passed_)));
    Ref result = Ref::checked(PyTuple_New(1 + std::ssize(kept_)));
    if (arguments.size() != 1 || !PyList_Check(arguments[0]) ||
        PyList_GET_SIZE(arguments[0]) != input_count_) {
      raise(PyExc_ValueError, "expected a list with each of the graph's inputs");
    }
    PyObject* const* inputs = PySequence_Fast_ITEMS(arguments[0]);
    for (size_t i = 0; i < passed_.size(); ++i)
      PyList_SET_ITEM(passed.get(), i, Py_NewRef(inputs[passed_[i]]));
    PyTuple_SET_ITEM(result.get(), 0, Py_NewRef(passed.get()));
    for (size_t i = 0; i < kept_.size(); ++i)
      PyTuple_SET_ITEM(result.get(), i + 1, Py_NewRef(inputs[kept_[i]]));
    if (PyList_SetSlice(arguments[0], 0, PY_SSIZE_T_MAX, nullptr) < 0) throw PythonError();
    return result;
  }

 private:
  explicit Regrouping(Record record)
      : input_count_(record.integer("input_count")),
        passed_(record.integers("passed")),
        kept_(record.integers("kept")) {
    const auto is_input = [&](int64_t index) { return index >= 0 && index < input_count_; };
    if (!std::ranges::all_of(passed_, is_input) || !std::ranges::all_of(kept_, is_input)) {
      raise(PyExc_ValueError, "the plan names an input that the graph lacks");
    }
  }

  int64_t input_count_;
  std::vector<int64_t> passed_;
  std::vector<int64_t> kept_;
};

}  // namespace tripguard
