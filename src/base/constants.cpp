#include "base/constants.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <vector>

#include "base/shared.h"
#include "base/state.h"

namespace tripguard {

struct ConstantTypes : std::vector<PyTypeObject*> {};

namespace {

constexpr int kDeepestConstant = 32;

bool is_constant(PyObject* value, int depth) {
  PyTypeObject* type = Py_TYPE(value);
  if (type == &PyUnicode_Type || type == &PyLong_Type || type == &PyFloat_Type || type == &PyBool_Type ||
      value == Py_None || type == &PyBytes_Type || type == &PyComplex_Type || type == &PyRange_Type ||
      value == Py_Ellipsis) {
    return true;
  }
  if (depth == kDeepestConstant) return false;
  const auto constant = [&](PyObject* part) { return is_constant(part, depth + 1); };
  if (type == &PySlice_Type) {
    const auto* slice = reinterpret_cast<PySliceObject*>(value);
    return constant(slice->start) && constant(slice->stop) && constant(slice->step);
  }
  if (type == &PyFrozenSet_Type) {
    const auto* set = reinterpret_cast<PySetObject*>(value);
    return std::all_of(set->table, set->table + set->mask + 1,
                       [&](const setentry& entry) { return entry.key == nullptr || constant(entry.key); });
  }
  const auto& registered = *state.constant_types;
  if (type != &PyTuple_Type && std::ranges::find(registered, type) == registered.end()) return false;
  if (!PyTuple_Check(value)) return true;
  PyObject** items = PySequence_Fast_ITEMS(value);
  return std::all_of(items, items + PyTuple_GET_SIZE(value), constant);
}

bool same_bits(double first, double second) {
  return std::bit_cast<uint64_t>(first) == std::bit_cast<uint64_t>(second) ||
         (std::isnan(first) && std::isnan(second));
}

// The length is read on every turn, since a comparison can run code that shrinks a list.
bool same_items(PyObject* value, PyObject* expected) {
  for (Py_ssize_t i = 0; Py_SIZE(value) == Py_SIZE(expected); ++i) {
    if (i >= Py_SIZE(value)) return true;
    if (!exactly_equal(Ref::borrow(PySequence_Fast_GET_ITEM(value, i)).get(),
                       Ref::borrow(PySequence_Fast_GET_ITEM(expected, i)).get())) {
      return false;
    }
  }
  return false;
}

bool same_lists(const Ref& value, const Ref& expected) {
  return value && expected && same_items(value.get(), expected.get());
}

// Equal sets can hold 1 and 1.0, and can iterate in different orders: pair the members up first.
bool same_members(PyObject* value, PyObject* expected) {
  if (!attempt_is(PyObject_RichCompareBool(value, expected, Py_EQ))) return false;
  const Ref members = attempt(PySequence_List(value));
  const Ref wanted = attempt(PySequence_List(expected));
  const Ref twins = attempt(PyDict_New());
  if (!members || !wanted || !twins) return false;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(wanted.get()); ++i) {
    PyObject* member = PyList_GET_ITEM(wanted.get(), i);
    if (!attempt_is(PyDict_SetItem(twins.get(), member, member), false)) return false;
  }
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(members.get()); ++i) {
    PyObject* member = PyList_GET_ITEM(members.get(), i);
    const Ref twin = attempt(PyObject_GetItem(twins.get(), member));
    if (!twin || !exactly_equal(member, twin.get())) return false;
  }
  return true;
}

bool same_contents(PyObject* value, PyObject* expected) {
  if (PyTuple_Check(value) || PyList_Check(value)) return same_items(value, expected);
  if (PyDict_Check(value)) {
    const auto items =
        PyODict_Check(value) ? PyMapping_Items : PyDict_Items;  // move_to_end leaves the dict alone
    return same_lists(attempt(items(value)), attempt(items(expected)));
  }
  if (PyAnySet_Check(value)) return same_members(value, expected);
  if (PySlice_Check(value)) {
    const auto* a = reinterpret_cast<PySliceObject*>(value);
    const auto* b = reinterpret_cast<PySliceObject*>(expected);
    return exactly_equal(a->start, b->start) && exactly_equal(a->stop, b->stop) &&
           exactly_equal(a->step, b->step);
  }
  if (PyRange_Check(value)) {  // all empty ranges are equal, whatever their bounds
    return std::ranges::all_of(std::array{"start", "stop", "step"}, [&](const char* bound) {
      return exactly_equal(Ref::checked(PyObject_GetAttrString(value, bound)).get(),
                           Ref::checked(PyObject_GetAttrString(expected, bound)).get());
    });
  }
  return attempt_is(PyObject_RichCompareBool(value, expected, Py_EQ));
}

}  // namespace

void register_constant_type(PyTypeObject* type) { state.constant_types->push_back(as_type(Py_NewRef(type))); }

bool is_constant(PyObject* value) { return is_constant(value, 0); }

bool exactly_equal(PyObject* value, PyObject* expected) {
  if (value == expected) return true;
  if (Py_TYPE(value) != Py_TYPE(expected)) return false;
  if (PyFloat_Check(value)) return same_bits(PyFloat_AS_DOUBLE(value), PyFloat_AS_DOUBLE(expected));
  if (PyComplex_Check(value)) {
    const Py_complex a = PyComplex_AsCComplex(value);
    const Py_complex b = PyComplex_AsCComplex(expected);
    return same_bits(a.real, b.real) && same_bits(a.imag, b.imag);
  }
  if (!attempt_is(Py_EnterRecursiveCall(" in a guard"), false)) return false;
  struct Leave {
    ~Leave() { Py_LeaveRecursiveCall(); }
  } const leave;
  return same_contents(value, expected);
}

bool interchangeable(PyObject* first, PyObject* second) {
  if (first == second) return true;
  if (Py_TYPE(first) != Py_TYPE(second)) return false;
  if (PyTuple_CheckExact(first)) {
    PyObject** a = PySequence_Fast_ITEMS(first);
    PyObject** b = PySequence_Fast_ITEMS(second);
    return std::equal(a, a + PyTuple_GET_SIZE(first), b, b + PyTuple_GET_SIZE(second), interchangeable);
  }
  // `==` tells two NaN objects apart from one, so the comparison must hold in both senses.
  return is_constant(first) && is_constant(second) && exactly_equal(first, second) &&
         attempt_is(PyObject_RichCompareBool(first, second, Py_EQ));
}

uint64_t interchange_hash(PyObject* value) {
  if (PyTuple_CheckExact(value)) {
    uint64_t hash = 1;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(value); ++i) {
      hash = mix(hash, interchange_hash(PyTuple_GET_ITEM(value, i)));
    }
    return hash;
  }
  if (!is_constant(value)) return address_of(value);
  const Py_hash_t hash = PyObject_Hash(value);
  if (hash == -1) PyErr_Clear();  // a slice, before 3.12
  return static_cast<uint64_t>(hash);
}

}  // namespace tripguard
