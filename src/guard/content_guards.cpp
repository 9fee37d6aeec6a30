// Guards on all that a builtin container holds.
#include <algorithm>
#include <cstring>

#include "base/constants.h"
#include "guard/guard.h"

namespace tripguard {
namespace {

// A builtin container with nothing in it or, if the flag is set, None. No method of the value is called.
class Empty : public Guard {
 public:
  explicit Empty(Arguments arguments) : or_none_(arguments.flag(0)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    if (value == Py_None) return or_none_;
    PyTypeObject* base = container_class(value);
    if (base == nullptr || size_of(value) != 0) return false;
    // A subclass that counts for itself may keep its items elsewhere.
    PyTypeObject* type = Py_TYPE(value);
    return PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE) != 0 ||
           (_PyType_Lookup(type, TRIPGUARD_NAME("__len__")) ==
                _PyType_Lookup(base, TRIPGUARD_NAME("__len__")) &&
            _PyType_Lookup(type, TRIPGUARD_NAME("__bool__")) == nullptr);
  }
  bool observe(Seen value, Evidence& evidence) const override {
    if (value.anchored && is_constant(value.object)) return true;
    if (container_class(value.object) == nullptr || PyUnicode_Check(value.object)) return false;
    const auto [type, body] = evidence.typed(value);
    if (PyDict_Check(value.object)) {
      evidence.dict_size(value);
    } else if (PyAnySet_Check(value.object)) {
      evidence.poll(&reinterpret_cast<PySetObject*>(value.object)->used, body);
    } else {
      evidence.poll(&reinterpret_cast<PyVarObject*>(value.object)->ob_size, body);
    }
    return PyType_HasFeature(Py_TYPE(value.object), Py_TPFLAGS_IMMUTABLETYPE) != 0 ||
           (evidence.type_lookup(type, TRIPGUARD_NAME("__len__")) &&
            evidence.type_lookup(type, TRIPGUARD_NAME("__bool__")));
  }

 private:
  static PyTypeObject* container_class(PyObject* value) {
    for (PyTypeObject* base : {&PyDict_Type, &PyList_Type, &PyTuple_Type, &PySet_Type, &PyFrozenSet_Type,
                               &PyUnicode_Type, &PyBytes_Type, &PyByteArray_Type}) {
      if (PyObject_TypeCheck(value, base) != 0) return base;
    }
    PyTypeObject* type = Py_TYPE(value);
    const bool is_deque = PyType_HasFeature(type, Py_TPFLAGS_IMMUTABLETYPE) != 0 &&
                          std::strcmp(type->tp_name, "collections.deque") == 0;
    return is_deque ? type : nullptr;
  }
  static Py_ssize_t size_of(PyObject* container) {
    if (PyDict_Check(container)) return PyDict_GET_SIZE(container);
    if (PyAnySet_Check(container)) return PySet_GET_SIZE(container);
    return PyUnicode_Check(container) ? PyUnicode_GET_LENGTH(container) : Py_SIZE(container);
  }

  bool or_none_;
};

// Runs no Python if `constant` is one.
bool is_exactly(PyObject* value, PyObject* constant) {
  return value == constant || (is_constant(value) && exactly_equal(value, constant));
}

PyObject* constants(Arguments arguments, size_t index) {
  PyObject* tuple = arguments.of_type(index, &PyTuple_Type);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple); ++i) {
    if (!is_constant(PyTuple_GET_ITEM(tuple, i))) raise(PyExc_TypeError, "expected constants");
  }
  return tuple;
}

// A dict has exactly these constant keys, in the order in which it iterates. If values are given too, it
// has those, and is no OrderedDict.
class DictKeys : public Guard {
 public:
  explicit DictKeys(Arguments arguments)
      : keys_(constants(arguments, 0)),
        values_(arguments.object(1) == Py_None ? nullptr : constants(arguments, 1)) {
    if (values_ != nullptr && Py_SIZE(values_) != Py_SIZE(keys_)) {
      raise(PyExc_ValueError, "each key needs one value");
    }
  }
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    if (!PyDict_Check(value) || PyDict_GET_SIZE(value) != Py_SIZE(keys_)) return false;
    const cpython::CollectorPause pause;  // comparing frozen sets allocates
    if (PyODict_Check(value)) return values_ == nullptr && is_linked_in_order(value);
    PyObject* key = nullptr;
    PyObject* item = nullptr;
    for (Py_ssize_t cursor = 0, i = 0; PyDict_Next(value, &cursor, &key, &item) != 0; ++i) {
      if (!is_exactly(key, PyTuple_GET_ITEM(keys_, i))) return false;
      if (values_ != nullptr && !is_exactly(item, PyTuple_GET_ITEM(values_, i))) return false;
    }
    return true;
  }
  bool observe(Seen value, Evidence& evidence) const override {
    if (!PyDict_Check(value.object)) return false;
    evidence.known_dict(value);
    if (Py_SIZE(keys_) == 0) return evidence.dict_size(value) == 0;
    if (PyODict_Check(value.object)) {
      evidence.poll(&reinterpret_cast<cpython::OrderedDict*>(value.object)->state,
                    evidence.typed(value).body);
    }
    return values_ == nullptr ? evidence.same_keys(value) : evidence.same_items(value);
  }

 private:
  bool is_linked_in_order(PyObject* ordered) const {
    const auto* node = reinterpret_cast<cpython::OrderedDict*>(ordered)->first;
    for (Py_ssize_t i = 0; i < Py_SIZE(keys_); ++i, node = node->next) {
      if (node == nullptr || !is_exactly(node->key, PyTuple_GET_ITEM(keys_, i))) return false;
    }
    return node == nullptr;
  }

  PyObject* keys_;
  PyObject* values_;
};

// Each key of a dict is one of the strings in this frozen set.
class KeysWithin : public Guard {
 public:
  explicit KeysWithin(Arguments arguments) : names_(arguments.of_type(0, &PyFrozenSet_Type)) {
    if (!is_constant(names_)) raise(PyExc_TypeError, "expected constants");
  }
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    if (!PyDict_Check(value)) return false;
    PyObject* key = nullptr;
    for (Py_ssize_t cursor = 0; PyDict_Next(value, &cursor, &key, nullptr) != 0;) {
      if (!PyUnicode_CheckExact(key) || !attempt_is(PySet_Contains(names_, key))) return false;
    }
    return true;
  }
  bool observe(Seen value, Evidence& evidence) const override {
    if (!PyDict_Check(value.object)) return false;
    evidence.known_dict(value);
    if (PyDict_GET_SIZE(value.object) != 0) return evidence.same_keys(value);
    evidence.dict_size(value);
    return true;
  }

 private:
  PyObject* names_;
};

// A set has exactly the members of this frozen set of constants.
class Members : public Guard {
 public:
  explicit Members(Arguments arguments) : Members(arguments.of_type(0, &PyFrozenSet_Type)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    if (!PyAnySet_Check(value) || PySet_GET_SIZE(value) != PySet_GET_SIZE(members_)) return false;
    if (PySet_GET_SIZE(value) == 0) return true;
    const Ref frozen = attempt(PyFrozenSet_New(value));
    return frozen && is_constant_set(value) && exactly_equal(frozen.get(), members_);
  }
  // Removing one member and adding another can leave a set's counters as they were, so each member's slot is
  // polled too.
  bool observe(Seen value, Evidence& evidence) const override {
    if (!PyAnySet_Check(value.object) || !is_constant_set(value.object)) return false;
    const auto* set = reinterpret_cast<PySetObject*>(value.object);
    const uint32_t body = evidence.typed(value).body;
    evidence.poll(&set->used, body);
    if (set->used == 0) return true;
    evidence.poll(&set->mask, body);
    evidence.poll(static_cast<const void*>(&set->table), body);
    for (const setentry& entry : table(value.object)) {
      if (is_used(entry)) evidence.follow(&entry.key, body + 1);
    }
    return true;
  }

 protected:
  explicit Members(PyObject* members) : members_(members) {
    if (!is_constant(members_)) raise(PyExc_TypeError, "expected constants");
  }
  [[nodiscard]] PyObject* members() const { return members_; }
  static std::span<const setentry> table(PyObject* set) {
    const auto* object = reinterpret_cast<PySetObject*>(set);
    return {object->table, static_cast<size_t>(object->mask) + 1};
  }
  // The hash of a removed member is -1.
  static bool is_used(const setentry& entry) { return entry.key != nullptr && entry.hash != -1; }
  static bool is_constant_set(PyObject* set) {
    return std::ranges::all_of(table(set),
                               [](const setentry& it) { return !is_used(it) || is_constant(it.key); });
  }

 private:
  PyObject* members_;
};

// A set gives the constants in this tuple, in this order. That follows from its slots, which Members polls.
class MembersInOrder : public Members {
 public:
  explicit MembersInOrder(Arguments arguments) : Members(arguments.of_type(0, &PyTuple_Type)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    if (!PyAnySet_Check(value) || PySet_GET_SIZE(value) != PyTuple_GET_SIZE(members())) return false;
    Py_ssize_t next = 0;
    return std::ranges::all_of(table(value), [&](const setentry& it) {
      return !is_used(it) ||
             (is_constant(it.key) && exactly_equal(it.key, PyTuple_GET_ITEM(members(), next++)));
    });
  }
};

const Registration kKinds{
    maker<Empty>("empty"),
    maker<DictKeys>("dict_keys"),
    maker<KeysWithin>("keys_within"),
    maker<Members>("members"),
    maker<MembersInOrder>("members_in_order"),
};

}  // namespace

}  // namespace tripguard
