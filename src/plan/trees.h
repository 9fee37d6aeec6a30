// What the engine knows of PyTorch's CUDA graph trees as a whole: classes, settings and helpers.
#pragma once

#include <optional>

#include "base/native_type.h"
#include "plan/config_entry.h"
#include "tensor/tensor.h"

namespace tripguard {

// There is one in a process. `Trees` in `plans/descriptions.py` explains the fields.
class Trees {
 public:
  static constexpr const char* kName = "tripguard._core.Trees";

  explicit Trees(const Ref& description) : Trees(description, Record(description.get())) {}
  // Gives `address(tensor)` or None, so that Python can prove it on probe tensors.
  Ref call(Call call);
  [[nodiscard]] std::array<PyObject*, 1> references() const { return {description_.get()}; }

  // What `data_ptr()` gives. Empty if that would raise, warn or copy, as for an overwritten output.
  [[nodiscard]] std::optional<uint64_t> address(PyObject* tensor) {
    const TensorView view(tensor);
    if (!view.is_plain() || view.storage() == nullptr || view.has_guarded_data()) return std::nullopt;
    if (view.element_count() == 0) return 0;
    const int64_t offset = *view.storage_offset();
    if (offset == 0) return view.storage_data();
    const int64_t size = item_size(tensor, view.dtype());
    return size == 0 ? std::nullopt : std::optional(view.storage_data() + (offset * size));
  }
  // Whether the tensor's class leaves its methods alone.
  [[nodiscard]] bool is_ordinary(PyObject* tensor) const {
    return Py_IS_TYPE(tensor, as_type(tensor_class_)) || Py_IS_TYPE(tensor, as_type(parameter_class_));
  }
  // False under a setting that adds work to a replay, and while a tool has replaced one of PyTorch's methods.
  [[nodiscard]] bool is_as_planned();
  [[nodiscard]] bool captures(PyObject* sizes) const;
  [[nodiscard]] bool exceeds_limit(PyObject* recordings) const;
  [[nodiscard]] bool logs_mismatches() const;
  // The count of `cudagraph_mark_step_begin`, or null if the program does not call that.
  [[nodiscard]] Ref marked_step() const;
  [[nodiscard]] Ref generation() const;

  PyObject* chooser_code;
  PyObject* describe_function;
  PyObject* describe_recording;
  PyObject* copy_all;
  PyObject* storage_use_count;
  PyObject* rebuild_output;
  PyObject* refuse_live_input;
  PyObject* idle;
  PyObject* executing;
  PyObject* forward;
  PyObject* backward;
  uint64_t alignment;
  bool checks_after_copying;
  bool detaches_outputs;

 private:
  Trees(Ref description, Record record);
  // Zero if it is not known.
  int64_t item_size(PyObject* tensor, uint16_t dtype);
  bool has_stock_classes();

  Ref description_;
  PyObject* tensor_class_;
  PyObject* parameter_class_;
  PyObject* classes_;
  PyObject* are_classes_stock_;
  PyObject* logs_mismatches_;
  PyObject* step_box_;
  PyObject* generation_tracker_;
  std::vector<ConfigEntry> extras_;
  ConfigEntry capture_sizes_;
  ConfigEntry rerecord_limit_;
  // The version tags of `classes_` when `were_classes_stock_` was worked out.
  std::vector<unsigned> class_versions_;
  bool were_classes_stock_ = false;
  std::array<int64_t, 256> item_sizes_{};
};

}  // namespace tripguard
