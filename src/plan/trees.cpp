#include "plan/trees.h"

#include "plan/parts.h"

namespace tripguard {

Trees::Trees(Ref description, Record record)
    : chooser_code(record.required("chooser_code")),
      describe_function(record.required("describe_function")),
      describe_recording(record.required("describe_recording")),
      copy_all(record.required("copy_all")),
      storage_use_count(record.required("storage_use_count")),
      rebuild_output(record.required("rebuild_output")),
      refuse_live_input(record.required("refuse_live_input")),
      idle(record.required("idle")),
      executing(record.required("executing")),
      forward(record.required("forward")),
      backward(record.required("backward")),
      alignment(static_cast<uint64_t>(record.integer("alignment"))),
      checks_after_copying(record.flag("checks_after_copying")),
      detaches_outputs(record.flag("detaches_outputs")),
      description_(std::move(description)),
      tensor_class_(record.required("tensor_class")),
      parameter_class_(record.required("parameter_class")),
      classes_(record.required("classes")),
      are_classes_stock_(record.required("are_classes_stock")),
      logs_mismatches_(record.required("logs_mismatches")),
      step_box_(record.required("step_box")),
      generation_tracker_(record.required("generation_tracker")),
      extras_(record.records<ConfigEntry>("extras")),
      capture_sizes_(Record(record.required("capture_sizes"))),
      rerecord_limit_(Record(record.required("rerecord_limit"))),
      class_versions_(record.objects("classes").size()) {}

Ref Trees::call(Call call) {
  const auto arguments = call.positional();
  if (arguments.size() != 1) raise(PyExc_TypeError, "expected a tensor");
  const auto found = address(arguments[0]);
  return found ? Ref::checked(PyLong_FromUnsignedLongLong(*found)) : Ref::borrow(Py_None);
}

int64_t Trees::item_size(PyObject* tensor, uint16_t dtype) {
  if (dtype >= item_sizes_.size()) return 0;
  int64_t& size = item_sizes_.at(dtype);
  if (size == 0 && is_ordinary(tensor)) {
    size = integer_of(call_method(tensor, TRIPGUARD_NAME("element_size")).get());
  }
  return size;
}

bool Trees::has_stock_classes() {
  const auto class_at = [&](size_t index) { return as_type(PyTuple_GET_ITEM(classes_, index)); };
  bool is_known = true;
  for (size_t i = 0; i < class_versions_.size(); ++i) {
    is_known &= class_versions_[i] != 0 && class_versions_[i] == class_at(i)->tp_version_tag;
  }
  if (is_known) return were_classes_stock_;
  were_classes_stock_ = false;
  for (size_t i = 0; i < class_versions_.size(); ++i) {
    if (!cpython::assign_version_tag(class_at(i))) return false;
    class_versions_[i] = class_at(i)->tp_version_tag;
  }
  were_classes_stock_ = Ref::checked(PyObject_CallNoArgs(are_classes_stock_)).get() == Py_True;
  return were_classes_stock_;
}

bool Trees::is_as_planned() {
  return std::ranges::all_of(extras_, [](const ConfigEntry& it) { return it.value() == Py_False; }) &&
         has_stock_classes();
}

bool Trees::captures(PyObject* sizes) const {
  const Ref listed = Ref::borrow(capture_sizes_.value());
  if (!listed || listed.get() == Py_None) return static_cast<bool>(listed);
  const int found = PySequence_Contains(listed.get(), sizes);
  if (found < 0) throw PythonError();
  return found != 0;
}

bool Trees::exceeds_limit(PyObject* recordings) const {
  const Ref limit = Ref::borrow(rerecord_limit_.value());
  if (!limit) return true;
  const Ref count = recordings == nullptr ? Ref::checked(PyLong_FromLong(0)) : Ref::borrow(recordings);
  return !attempt_is(PyObject_RichCompareBool(count.get(), limit.get(), Py_GT), false);
}

bool Trees::logs_mismatches() const {
  return Ref::checked(PyObject_CallNoArgs(logs_mismatches_)).get() != Py_False;
}

Ref Trees::marked_step() const {
  Ref count = attribute_of(step_box_, TRIPGUARD_NAME("mark_step_counter"));
  return integer_of(count.get()) != 0 ? count : Ref();
}

Ref Trees::generation() const {
  Ref marked = marked_step();
  return marked ? marked : attribute_of(generation_tracker_, TRIPGUARD_NAME("generation"));
}

}  // namespace tripguard
