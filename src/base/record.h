// Reads the fields of a named tuple, which is how Python describes a plan to the engine.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/ref.h"

namespace tripguard {

inline int64_t integer_of(PyObject* value) {
  const int64_t number = PyLong_AsLongLong(value);
  if (number == -1 && PyErr_Occurred() != nullptr) throw PythonError();
  return number;
}

// The tuple owns its fields, so whoever owns it may keep borrowed pointers to them. Each reader throws if the
// field is absent or of another type.
class Record {
 public:
  explicit Record(PyObject* tuple) : tuple_(tuple) {
    if (!PyTuple_Check(tuple)) raise(PyExc_TypeError, "expected a named tuple");
  }

  // Borrowed. Null for None.
  [[nodiscard]] PyObject* object(const char* name) const {
    const Ref value = Ref::checked(PyObject_GetAttrString(tuple_, name));
    return value.get() == Py_None ? nullptr : value.get();
  }
  [[nodiscard]] PyObject* required(const char* name) const {
    PyObject* value = object(name);
    if (value == nullptr) raise(PyExc_TypeError, name);
    return value;
  }
  [[nodiscard]] bool flag(const char* name) const { return required(name) == Py_True; }
  [[nodiscard]] int64_t integer(const char* name) const { return integer_of(required(name)); }
  [[nodiscard]] std::vector<int64_t> integers(const char* name) const {
    return each<int64_t>(name, integer_of);
  }
  [[nodiscard]] std::span<PyObject* const> objects(const char* name) const {
    PyObject* items = required(name);
    if (!PyTuple_Check(items)) raise(PyExc_TypeError, name);
    return {PySequence_Fast_ITEMS(items), static_cast<size_t>(PyTuple_GET_SIZE(items))};
  }
  // Reads a tuple of named tuples, each into a T.
  template <typename T>
  [[nodiscard]] std::vector<T> records(const char* name) const {
    return each<T>(name, [](PyObject* item) { return T(Record(item)); });
  }

 private:
  template <typename T, typename Read>
  std::vector<T> each(const char* name, Read read) const {
    const auto items = objects(name);
    std::vector<T> result;
    result.reserve(items.size());
    for (PyObject* item : items) result.push_back(read(item));
    return result;
  }

  PyObject* tuple_;
};

}  // namespace tripguard
