// Values that can never change, and exact comparison.
#pragma once

#include <cstdint>

#include "base/ref.h"

namespace tripguard {

// Adds a C type whose instances are immutable, hold no user object and compare without running Python.
void register_constant_type(PyTypeObject* type);

// True if `value` is immutable all the way down. A witness may own such a value: that keeps no
// user object alive, and makes its address stand for its contents.
bool is_constant(PyObject* value);

// Equality with no coercion: the same types at every level, and floats by their bits (all NaNs are
// equal). Runs no Python code if both values are constants.
bool exactly_equal(PyObject* value, PyObject* expected);

// Whether one value can stand in for the other as the argument of a source or guard. Runs no Python.
bool interchangeable(PyObject* first, PyObject* second);
uint64_t interchange_hash(PyObject* value);

}  // namespace tripguard
