// Does the work of `CompiledFxGraph.__call__`, which stands in front of the code that Inductor generates.
#pragma once

#include "base/native_type.h"
#include "base/record.h"
#include "dynamo/host.h"

namespace tripguard {

// It is called with a list of inputs. `InductorCall` in `plans/descriptions.py` explains the fields.
class InductorCall {
 public:
  static constexpr const char* kName = "tripguard._core.InductorCall";

  explicit InductorCall(const Ref& description) : InductorCall(description, Record(description.get())) {}
  [[nodiscard]] Ref call(Call call) const;
  [[nodiscard]] std::array<PyObject*, 1> references() const { return {description_.get()}; }

 private:
  InductorCall(Ref description, Record record);
  [[nodiscard]] bool is_as_planned() const;
  [[nodiscard]] bool finish_metrics() const;

  Ref description_;
  PyObject* graph_;
  PyObject* stock_call_;
  PyObject* generated_;
  PyObject* run_;
  Flag is_recording_;
  Flag metrics_;
};

}  // namespace tripguard
