// Reads one setting of a PyTorch config module, as its `__getattr__` would in this thread and context.
#pragma once

#include "base/record.h"
#include "dynamo/host.h"

namespace tripguard {

// `ConfigEntry` in `plans/descriptions.py` explains the fields.
class ConfigEntry {
 public:
  explicit ConfigEntry(Record record)
      : unset_(record.required("unset")),
        is_deleted_(field(record, TRIPGUARD_NAME("hide"))),
        forced_(field(record, TRIPGUARD_NAME("env_value_force"))),
        assigned_(field(record, TRIPGUARD_NAME("user_override"))),
        from_environment_(field(record, TRIPGUARD_NAME("env_value_default"))),
        default_(field(record, TRIPGUARD_NAME("default"))) {}

  // Borrowed. Null for a setting that has been deleted.
  [[nodiscard]] PyObject* value() const {
    if (is_deleted_.is_set()) return nullptr;
    if (PyObject* forced = forced_.value(); is_given(forced)) return forced;
    PyObject* assigned = assigned_.value();
    if (assigned != nullptr && PyContextVar_CheckExact(assigned)) {
      if (PyContextVar_Get(assigned, nullptr, &assigned) < 0) throw PythonError();
      Py_XDECREF(assigned);  // the context or the variable still owns it
    }
    if (is_given(assigned)) return assigned;
    PyObject* from_environment = from_environment_.value();
    return is_given(from_environment) ? from_environment : default_.value();
  }

 private:
  static Flag field(Record record, PyObject* name) {
    return {Ref::borrow(record.required("fields")), Ref::borrow(name)};
  }
  [[nodiscard]] bool is_given(PyObject* value) const { return value != nullptr && value != unset_; }

  PyObject* unset_;
  Flag is_deleted_;
  Flag forced_;
  Flag assigned_;
  Flag from_environment_;
  Flag default_;
};

}  // namespace tripguard
