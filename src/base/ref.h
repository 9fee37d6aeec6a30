// Ownership of Python objects, and how Python errors travel through C++.
#pragma once

#include <Python.h>

#include <exception>
#include <utility>

namespace tripguard {

// Thrown while Python's error indicator is set. Entry points catch it and return null.
struct PythonError : std::exception {};

// An owned reference, or null. Dropping one can run any Python code.
class Ref {
 public:
  Ref() = default;
  Ref(const Ref& other) : object_(Py_XNewRef(other.object_)) {}
  Ref(Ref&& other) noexcept : object_(other.release()) {}
  Ref& operator=(Ref other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Ref() { Py_XDECREF(object_); }

  static Ref steal(PyObject* object) { return Ref(object); }
  static Ref borrow(PyObject* object) { return Ref(Py_XNewRef(object)); }
  // Takes the result of a C API call, and throws if that call failed.
  static Ref checked(PyObject* object) {
    if (object == nullptr) throw PythonError();
    return Ref(object);
  }

  [[nodiscard]] PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }
  explicit operator bool() const { return object_ != nullptr; }

 private:
  explicit Ref(PyObject* object) : object_(object) {}
  PyObject* object_ = nullptr;
};

[[noreturn]] inline void raise(PyObject* type, const char* message) {
  PyErr_SetString(type, message);
  throw PythonError();
}

// Clears an exception that a guard raised, which only means that the guard fails. KeyboardInterrupt and its
// like, and whatever a signal handler raises, belong to the caller: for those it throws PythonError.
[[gnu::cold]] void clear_guard_error();

// The result of a C API call made for a guard: null if the call failed.
inline Ref attempt(PyObject* result) {
  if (result == nullptr) clear_guard_error();
  return Ref::steal(result);
}

// The same for calls that return 1, 0 or -1.
inline bool attempt_is(int result, bool wanted = true) {
  if (result < 0) clear_guard_error();
  return result == static_cast<int>(wanted);
}

inline bool attempt_truth(PyObject* result) {
  const Ref owned = attempt(result);
  return owned && attempt_is(PyObject_IsTrue(owned.get()));
}

template <typename T>
PyObject* as_object(T* object) {
  return reinterpret_cast<PyObject*>(object);
}

inline PyTypeObject* as_type(PyObject* object) { return reinterpret_cast<PyTypeObject*>(object); }

// A string that is interned once and never freed.
#define TRIPGUARD_NAME(text)                                        \
  ([] {                                                             \
    static PyObject* const name = PyUnicode_InternFromString(text); \
    return name;                                                    \
  }())

}  // namespace tripguard
