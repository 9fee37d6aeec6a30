// Reads the fields of a named tuple, which is how Python describes a plan to the engine.
#pragma once

#include <cstdint>
#include <vector>

#include "base/ref.h"

namespace tripguard {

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
  [[nodiscard]] int64_t integer(const char* name) const { return to_integer(required(name)); }
  [[nodiscard]] std::vector<int64_t> integers(const char* name) const {
    return each<int64_t>(name, to_integer);
  }
  // Reads a tuple of named tuples, each into a T.
  template <typename T>
  [[nodiscard]] std::vector<T> records(const char* name) const {
    return each<T>(name, [](PyObject* item) { return T(Record(item)); });
  }

 private:
  static int64_t to_integer(PyObject* value) {
    const int64_t number = PyLong_AsLongLong(value);
    if (number == -1 && PyErr_Occurred() != nullptr) throw PythonError();
    return number;
  }

  template <typename T, typename Read>
  std::vector<T> each(const char* name, Read read) const {
    PyObject* items = required(name);
    if (!PyTuple_Check(items)) raise(PyExc_TypeError, name);
    std::vector<T> result;
    result.reserve(static_cast<size_t>(PyTuple_GET_SIZE(items)));
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(items); ++i)
      result.push_back(read(PyTuple_GET_ITEM(items, i)));
    return result;
  }

  PyObject* tuple_;
};

}  // namespace tripguard
