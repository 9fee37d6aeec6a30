// Guards on the size, members and order of containers and iterators.
#include <vector>

#include "base/constants.h"
#include "guard/guard.h"

namespace tripguard {
namespace {

class Length : public Guard {
 public:
  explicit Length(Arguments arguments) : length_(static_cast<Py_ssize_t>(arguments.bits(0))) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    const Py_ssize_t length = PyAnySet_Check(value) ? PySet_GET_SIZE(value) : PySequence_Length(value);
    if (length < 0) clear_guard_error();
    return length == length_;
  }
  bool observe(Seen value, Evidence& evidence) const override {
    const auto [type, body] = evidence.typed(value);
    if (PyAnySet_Check(value.object)) {
      evidence.poll(&reinterpret_cast<PySetObject*>(value.object)->used, body);
      return true;
    }
    if (!PyList_Check(value.object) && !PyTuple_Check(value.object)) return false;
    PyObject* name = TRIPGUARD_NAME("__len__");
    const auto method = evidence.type_lookup(type, name);
    evidence.sequence_size(value);
    return method &&
           method->object == _PyType_Lookup(PyList_Check(value.object) ? &PyList_Type : &PyTuple_Type, name);
  }

 private:
  Py_ssize_t length_;
};

class DictLength : public Guard {
 public:
  explicit DictLength(Arguments arguments) : length_(arguments.integer(0)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    return PyDict_Check(value) && PyDict_GET_SIZE(value) == length_;
  }
  bool observe(Seen value, Evidence& evidence) const override {
    if (!PyDict_Check(value.object)) return false;
    evidence.known_dict(value);
    evidence.dict_size(value);
    return true;
  }

 private:
  Py_ssize_t length_;
};

// An object that is no dict has no keys.
class DictHas : public Guard {
 public:
  explicit DictHas(Arguments arguments) : wanted_(arguments.flag(0)), key_(arguments.object(1)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    return attempt_is(PyDict_Check(value) ? PyDict_Contains(value, key_) : 0, wanted_);
  }
  bool observe(Seen value, Evidence& evidence) const override {
    if (!PyDict_Check(value.object) || !is_constant(key_)) return false;
    evidence.known_dict(value);
    return evidence.dict_item(value, key_).has_value();
  }

 private:
  bool wanted_;
  PyObject* key_;
};

// A dict lacks this key, or has a false value under it, such as an empty dict.
class DictItemIsEmpty : public Guard {
 public:
  explicit DictItemIsEmpty(Arguments arguments) : key_(arguments.text(0)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    if (!PyDict_Check(value)) return false;
    const Ref item = Ref::borrow(PyDict_GetItemWithError(value, key_));
    if (item) return attempt_is(PyObject_IsTrue(item.get()), false);
    return attempt_is(PyErr_Occurred() == nullptr ? 1 : -1);
  }
  bool observe(Seen value, Evidence& evidence) const override {
    if (!PyDict_Check(value.object)) return false;
    evidence.known_dict(value);
    const auto item = evidence.dict_item(value, key_);
    return item && item->object == nullptr;
  }

 private:
  PyObject* key_;
};

// Whether a set has a member. No single word of a set is sure to change with its members, so only a frozen
// set is witnessed.
class SetHas : public Guard {
 public:
  explicit SetHas(Arguments arguments) : wanted_(arguments.flag(0)), member_(arguments.object(1)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    return attempt_is(PyAnySet_Check(value) ? PySet_Contains(value, member_) : 0, wanted_);
  }
  bool observe(Seen value, Evidence& /*evidence*/) const override {
    return value.anchored && is_constant(value.object) && is_constant(member_);
  }

 private:
  bool wanted_;
  PyObject* member_;
};

// `tuple(value.keys())` equals these.
class MappingKeys : public Guard {
 public:
  explicit MappingKeys(Arguments arguments) : keys_(arguments.of_type(0, &PyTuple_Type)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    const Ref listed = attempt(PyMapping_Keys(value));
    const Ref keys = listed ? attempt(PySequence_Tuple(listed.get())) : Ref();
    return keys && attempt_is(PyObject_RichCompareBool(keys.get(), keys_, Py_EQ));
  }

 private:
  PyObject* keys_;
};

bool observe_items(Seen value, Evidence& evidence) {
  if (!PyDict_Check(value.object)) return false;
  evidence.known_dict(value);
  return evidence.same_items(value);
}

// A dict holds these very keys and values, in this order. The addresses alternate between the two.
class DictIs : public Guard {
 public:
  explicit DictIs(Arguments arguments) {
    const Arguments parts = arguments.tuple(0);
    for (size_t i = 0; i < parts.size(); ++i) addresses_.push_back(parts.bits(i));
  }
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    if (!PyDict_Check(value) || static_cast<size_t>(PyDict_GET_SIZE(value)) * 2 != addresses_.size())
      return false;
    PyObject* key = nullptr;
    PyObject* item = nullptr;
    size_t next = 0;
    for (Py_ssize_t cursor = 0; PyDict_Next(value, &cursor, &key, &item) != 0; next += 2) {
      if (address_of(key) != addresses_[next] || address_of(item) != addresses_[next + 1]) return false;
    }
    return true;
  }
  bool observe(Seen value, Evidence& evidence) const override { return observe_items(value, evidence); }

 private:
  std::vector<uint64_t> addresses_;
};

// `stamp(dict)` is this int, where `stamp` is a C function whose answer changes only with the dict.
class DictStamp : public Guard {
 public:
  explicit DictStamp(Arguments arguments) : stamp_(arguments.callable(0)), expected_(arguments.bits(1)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    const Ref stamp = PyDict_Check(value) ? attempt(PyObject_CallOneArg(stamp_, value)) : Ref();
    return stamp && PyLong_Check(stamp.get()) && PyLong_AsUnsignedLongLongMask(stamp.get()) == expected_;
  }
  bool observe(Seen value, Evidence& evidence) const override {
    return PyCFunction_Check(stamp_) && observe_items(value, evidence);
  }

 private:
  PyObject* stamp_;
  uint64_t expected_;
};

// The real order of an OrderedDict, as indices into the order of the dict under it.
class Ordered : public Guard {
 public:
  explicit Ordered(Arguments arguments) {
    const Arguments permutation = arguments.tuple(0);
    for (size_t i = 0; i < permutation.size(); ++i) indices_.push_back(permutation.integer(i));
  }
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    if (!PyODict_Check(value) || static_cast<size_t>(PyDict_GET_SIZE(value)) != indices_.size()) return false;
    const auto* node = reinterpret_cast<cpython::OrderedDict*>(value)->first;
    for (const Py_ssize_t index : indices_) {
      PyObject* key = nullptr;
      PyObject* item = nullptr;
      if (node == nullptr || !cpython::dict_item_at(value, index, &key, &item) || key != node->key)
        return false;
      node = node->next;
    }
    return node == nullptr;
  }
  bool observe(Seen value, Evidence& evidence) const override {
    if (!PyODict_Check(value.object)) return false;
    // move_to_end() leaves the dict beneath alone, so no watcher hears of it, but it does raise this counter.
    // Another OrderedDict could have the same count, and same_keys() proves that it is the same one.
    evidence.poll(&reinterpret_cast<cpython::OrderedDict*>(value.object)->state, evidence.typed(value).body);
    return evidence.same_keys(value);
  }

 private:
  std::vector<Py_ssize_t> indices_;
};

class TupleIteratorLength : public Guard {
 public:
  explicit TupleIteratorLength(Arguments arguments) : length_(arguments.integer(0)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    if (!Py_IS_TYPE(value, &PyTupleIter_Type)) return false;
    const auto* iterator = reinterpret_cast<cpython::TupleIterator*>(value);
    return length_ == (iterator->tuple == nullptr ? 0 : Py_SIZE(iterator->tuple) - iterator->index);
  }

 private:
  Py_ssize_t length_;
};

// What is left of a range iterator has this start, stop and step.
class RangeIterator : public Guard {
 public:
  explicit RangeIterator(Arguments arguments) : expected_(arguments.of_type(0, &PyRange_Type)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    if (!Py_IS_TYPE(value, &PyRangeIter_Type) && !Py_IS_TYPE(value, &PyLongRangeIter_Type)) return false;
    // (iter, (range,), index), where later versions have already dropped the items before the index.
    const Ref state = attempt(PyObject_CallMethodNoArgs(value, TRIPGUARD_NAME("__reduce__")));
    if (!state) return false;
    PyObject* range = PyTuple_GET_ITEM(PyTuple_GET_ITEM(state.get(), 1), 0);
    const Ref rest = Ref::checked(PySlice_New(PyTuple_GET_ITEM(state.get(), 2), nullptr, nullptr));
    const Ref left = attempt(PyObject_GetItem(range, rest.get()));
    return left && exactly_equal(left.get(), expected_);
  }

 private:
  PyObject* expected_;
};

const Registration kKinds{
    maker<Length>("length"),
    maker<DictLength>("dict_length"),
    maker<DictHas>("dict_has"),
    maker<DictItemIsEmpty>("dict_item_is_empty"),
    maker<SetHas>("set_has"),
    maker<MappingKeys>("mapping_keys"),
    maker<DictIs>("dict_is"),
    maker<DictStamp>("dict_stamp"),
    maker<Ordered>("ordered"),
    maker<TupleIteratorLength>("tuple_iterator_length"),
    maker<RangeIterator>("range_iterator"),
};

}  // namespace

}  // namespace tripguard
