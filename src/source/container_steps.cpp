// Steps into dicts, sequences, sets and iterators.
#include "source/prover.h"
#include "source/step.h"

namespace tripguard {
namespace {

// `parent[key]`
class Item : public Step {
 public:
  explicit Item(Arguments arguments) : key_(arguments.object(0)) {}
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    return attempt(PyObject_GetItem(parent, key_));
  }
  std::optional<Seen> observe(Seen parent, Evidence& evidence) const override {
    const Known item = Prover(evidence).item(parent, {key_});
    return item.is(Known::object) ? item.seen() : std::nullopt;
  }

 private:
  PyObject* key_;
};

// `dict.__getitem__(parent, key)`, without `__missing__`.
class DictItem : public Step {
 public:
  explicit DictItem(Arguments arguments)
      : key_(arguments.object(0)),
        is_name_(PyUnicode_CheckExact(key_) && PyUnicode_CHECK_INTERNED(key_) != 0) {}
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    if (!PyDict_Check(parent)) return {};
    if (is_name_ && cpython::has_only_text_keys(parent)) return Ref::borrow(lookup_.find(parent, key_));
    return attempt(Py_XNewRef(PyDict_GetItemWithError(parent, key_)));
  }
  std::optional<Seen> observe(Seen parent, Evidence& evidence) const override {
    if (!PyDict_Check(parent.object)) return std::nullopt;
    evidence.known_dict(parent);
    return evidence.dict_item(parent, key_);
  }

 private:
  PyObject* key_;
  bool is_name_;
  cpython::RepeatedLookup lookup_;
};

// The key or value at an index, in the order of `dict.keys(parent)`.
template <bool wants_key>
class DictAt : public Step {
 public:
  explicit DictAt(Arguments arguments) : boxed_(arguments.object(0)), index_(arguments.integer(0)) {}
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    PyObject* key = nullptr;
    PyObject* value = nullptr;
    if (!PyDict_Check(parent) || !cpython::dict_item_at(parent, index_, &key, &value)) return {};
    return Ref::borrow(wants_key ? key : value);
  }
  std::optional<Seen> observe(Seen parent, Evidence& evidence) const override {
    if (!PyDict_Check(parent.object)) return std::nullopt;
    evidence.known_dict(parent);
    return wants_key ? evidence.dict_key_at(parent, boxed_) : evidence.dict_value_at(parent, boxed_);
  }

 private:
  PyObject* boxed_;
  Py_ssize_t index_;
};

// An item of a list or a tuple, whatever `__getitem__` its class has.
template <unsigned long subclass_flag>
class SequenceItem : public Step {
 public:
  explicit SequenceItem(Arguments arguments) : index_(arguments.integer(0)) {}
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    if (!fits(parent) || index_ < 0 || index_ >= Py_SIZE(parent)) return {};
    return Ref::borrow(PySequence_Fast_GET_ITEM(parent, index_));
  }
  std::optional<Seen> observe(Seen parent, Evidence& evidence) const override {
    if (!fits(parent.object)) return std::nullopt;
    evidence.typed(parent);
    return evidence.sequence_item(parent, index_);
  }

 private:
  static bool fits(PyObject* parent) { return PyType_HasFeature(Py_TYPE(parent), subclass_flag) != 0; }
  Py_ssize_t index_;
};

// `list(parent)[index]`
class SetItem : public Step {
 public:
  explicit SetItem(Arguments arguments) : index_(arguments.integer(0)) {}
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    const Ref members =
        attempt(PyAnySet_Check(parent) ? PySet_Type.tp_iter(parent) : PyObject_GetIter(parent));
    Ref member;
    for (Py_ssize_t i = 0; members && i <= index_; ++i) {
      member = attempt(PyIter_Next(members.get()));
      if (!member) break;
    }
    return member;
  }

 private:
  Py_ssize_t index_;
};

// The item that a tuple iterator would give after `index` others.
class TupleIteratorItem : public Step {
 public:
  explicit TupleIteratorItem(Arguments arguments) : index_(arguments.integer(0)) {}
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    if (!Py_IS_TYPE(parent, &PyTupleIter_Type)) return {};
    const auto* iterator = reinterpret_cast<cpython::TupleIterator*>(parent);
    if (iterator->tuple == nullptr || index_ < 0 || index_ >= Py_SIZE(iterator->tuple) - iterator->index)
      return {};
    return Ref::borrow(PyTuple_GET_ITEM(iterator->tuple, iterator->index + index_));
  }

 private:
  Py_ssize_t index_;
};

const Registration kKinds{
    maker<Item>("item"),
    maker<DictItem>("dict_item"),
    maker<DictAt<true>>("dict_key_at"),
    maker<DictAt<false>>("dict_value_at"),
    maker<SequenceItem<Py_TPFLAGS_LIST_SUBCLASS>>("list_item"),
    maker<SequenceItem<Py_TPFLAGS_TUPLE_SUBCLASS>>("tuple_item"),
    maker<SetItem>("set_item"),
    maker<TupleIteratorItem>("tuple_iterator_item"),
};

}  // namespace

}  // namespace tripguard
