#include "watch/evidence.h"

#include <algorithm>

#include "base/constants.h"

namespace tripguard {
namespace {

// Hashing such a key, or comparing it with another, runs no Python and gives the same answer for ever.
bool is_plain_key(PyObject* key) {
  PyTypeObject* type = Py_TYPE(key);
  return is_constant(key) || (type->tp_richcompare == PyBaseObject_Type.tp_richcompare &&
                              type->tp_hash == PyBaseObject_Type.tp_hash && !cpython::is_heap_type(type));
}

// The value under this very key object, unless a real lookup could ask the `__eq__` of another key first.
// It calls neither `__hash__` nor `__eq__`.
PyObject* find_identical(PyObject* dict, PyObject* wanted) {
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t cursor = 0; PyDict_Next(dict, &cursor, &key, &value) != 0;) {
    if (key == wanted) return cpython::shares_hash(dict, cursor) ? nullptr : value;
  }
  return nullptr;
}

// A lookup in a dict that has gained a key other than a str could call `__eq__`. Then this gives an object
// that no witness has recorded, so the scan fails.
PyObject* find_text(PyObject* dict, PyObject* key) {
  static PyObject unknown;
  return cpython::has_only_text_keys(dict) ? PyDict_GetItemWithError(dict, key) : &unknown;
}

template <bool wants_key>
PyObject* find_at(PyObject* dict, PyObject* index) {
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  if (!cpython::dict_item_at(dict, PyLong_AsSsize_t(index), &key, &value)) return nullptr;
  return wants_key ? key : value;
}

uint32_t body_of(Seen seen) { return seen.anchored ? seen.level : seen.level + 1; }

}  // namespace

Evidence::Mark Evidence::begin(uint32_t origin, bool busy) {
  origin_ = origin;
  busy_ = busy;
  return {facts_.words.size(), facts_.blocks.size(), facts_.probes.size(), facts_.interests.size(),
          facts_.keys.size()};
}

void Evidence::abandon(const Mark& mark) {
  facts_.words.resize(mark[0]);
  facts_.blocks.resize(mark[1]);
  facts_.probes.resize(mark[2]);
  facts_.interests.resize(mark[3]);
  facts_.keys.resize(mark[4]);
}

bool Evidence::ignored(Cause cause) {
  return ((state.switches.blind >> static_cast<unsigned>(cause)) & 1U) != 0;
}

void Evidence::poll(const void* word, uint32_t level, Cause cause, bool tag) {
  if (!ignored(cause)) facts_.words.push_back({word, read_word(word), level, {origin_, cause, tag}});
}

void Evidence::poll(const void* words, const Pattern& pattern, uint32_t level) {
  if (!ignored(Cause::tensor))
    facts_.blocks.push_back({words, pattern, level, {origin_, Cause::tensor, false}});
}

void Evidence::require_keys(uint64_t own, uint64_t effective) {
  const KeysFact fact{own, effective};
  if (std::ranges::find(facts_.keys, fact) == facts_.keys.end()) facts_.keys.push_back(fact);
}

Seen Evidence::own(Ref constant) { return {facts_.owned.emplace_back(std::move(constant)).get()}; }

Seen Evidence::unanchored(PyObject* object, uint32_t level) {
  if (object == nullptr) return {};
  return is_constant(object) ? own(Ref::borrow(object)) : Seen{object, level, false};
}

Seen Evidence::root(PyObject* object) { return unanchored(object, 0); }

Seen Evidence::follow(PyObject* const* slot, uint32_t level, Cause cause) {
  poll(static_cast<const void*>(slot), level, cause);
  return unanchored(*slot, level + 1);
}

Seen Evidence::probe(Probe probe, uint32_t level, Cause cause) {
  probe.value = probe.read(probe.owner, probe.key);
  if (!ignored(cause)) facts_.probes.push_back({probe, level, {origin_, cause, false}});
  return unanchored(probe.value, level + 1);
}

Seen Evidence::anchor(Seen seen) {
  if (seen.anchored) return seen;
  if (PyType_Check(seen.object) && !cpython::is_heap_type(as_type(seen.object))) return {seen.object};
  PyObject*& weakref = weakrefs_[seen.object];
  if (weakref == nullptr) weakref = own(Ref::checked(PyWeakref_NewRef(seen.object, nullptr))).object;
  poll(static_cast<const void*>(&reinterpret_cast<PyWeakReference*>(weakref)->wr_object), 0);
  return {seen.object, 1, true};
}

Seen Evidence::referent(Seen weakref) {
  const auto read = [](PyObject* owner, PyObject* /*key*/) { return cpython::referent(owner); };
  return probe({read, weakref.object, nullptr, nullptr}, body_of(weakref), Cause::object);
}

void Evidence::same_class(Seen seen) {
  const bool assignable =
      PyType_HasFeature(Py_TYPE(seen.object), Py_TPFLAGS_IMMUTABLETYPE) == 0 || PyModule_Check(seen.object);
  if (assignable || !seen.anchored) poll(static_cast<const void*>(&seen.object->ob_type), seen.level);
}

Evidence::Typed Evidence::typed(Seen seen) {
  same_class(seen);
  // Assigning to __class__ keeps the layout, so an anchored object's body does not wait for its class.
  return {anchor({as_object(Py_TYPE(seen.object)), 0, false}), body_of(seen)};
}

void Evidence::known_dict(Seen seen) {
  // A dict that is watched reports its death, which anchors it.
  const bool watched = cpython::kHasDictWatchers && !repeats_lookups();
  if (!seen.anchored && !watched) typed(seen);
}

Py_ssize_t Evidence::sequence_size(Seen sequence) {
  if (!sequence.anchored || PyList_Check(sequence.object)) {
    poll(&reinterpret_cast<PyVarObject*>(sequence.object)->ob_size, body_of(sequence));
  }
  return Py_SIZE(sequence.object);
}

Seen Evidence::sequence_item(Seen sequence, Py_ssize_t index) {
  if (const Py_ssize_t size = sequence_size(sequence); index < 0 || index >= size) return {};
  PyObject** slot = PySequence_Fast_ITEMS(sequence.object) + index;
  if (PyList_Check(sequence.object)) {
    poll(static_cast<const void*>(&reinterpret_cast<PyListObject*>(sequence.object)->ob_item),
         body_of(sequence));
  } else if (sequence.anchored) {
    return {*slot, sequence.level, true};
  }
  return follow(slot, body_of(sequence) + 1);
}

bool Evidence::repeats_lookups() const {
  return busy_ || (cpython::kHasDictWatchers && !DictWatch::available());
}

uint32_t Evidence::watch(Seen dict, Interest::In in, Py_hash_t hash, Cause cause) {
  if constexpr (cpython::kHasDictWatchers) {
    // The watcher also reports the dict's death, so its values are alive however it was reached.
    if (!ignored(cause)) facts_.interests.push_back({dict.object, hash, origin_, in, cause});
    if (in == Interest::In::keys && cpython::hides_additions(dict.object)) {
      poll(&reinterpret_cast<PyDictObject*>(dict.object)->ma_used, 0, cause);
    }
    return 0;
  }
  poll(cpython::dict_version(dict.object), body_of(dict), cause, true);
  return body_of(dict) + 1;
}

// On 3.11, an attribute store can free the old value before it changes the version tag of the object's
// `__dict__`. Any dict with several references could be some object's `__dict__`.
bool Evidence::may_lag(PyObject* dict) const {
  return !cpython::kHasDictWatchers && (Py_REFCNT(dict) > 1 || lagging_dicts_.contains(dict));
}

Seen Evidence::stored(PyObject* dict, PyObject* key, Seen value, Cause cause) {
  if (value.object == nullptr || !may_lag(dict) || !PyUnicode_CheckExact(key)) return value;
  // No finaliser runs for a value that the witness owns, so nothing can look before the tag changes.
  if (is_constant(value.object)) return own(Ref::borrow(value.object));
  for (PyObject* const* slot : cpython::value_slots(dict, PyObject_Hash(key))) {
    if (*slot == value.object) poll(static_cast<const void*>(slot), value.level, cause);
  }
  return {value.object, value.level + 1};
}

bool Evidence::same_keys(Seen dict) {
  if (repeats_lookups()) return false;
  watch(dict, Interest::In::keys, 0, Cause::dict);
  return true;
}

bool Evidence::same_items(Seen dict) {
  if (repeats_lookups()) return false;
  const uint32_t level = watch(dict, Interest::In::everything, 0, Cause::dict);
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t cursor = 0; may_lag(dict.object) && PyDict_Next(dict.object, &cursor, &key, &value) != 0;) {
    stored(dict.object, key, {value, level}, Cause::dict);
  }
  return true;
}

Py_ssize_t Evidence::dict_size(Seen dict) {
  auto* object = reinterpret_cast<PyDictObject*>(dict.object);
  if (!cpython::kHasDictWatchers || !same_keys(dict)) poll(&object->ma_used, body_of(dict), Cause::dict);
  return object->ma_used;
}

bool Evidence::has_plain_keys(PyObject* dict) {
  if (cpython::has_only_text_keys(dict)) return true;
  const auto [known, added] = plain_keyed_dicts_.emplace(dict, true);
  PyObject* key = nullptr;
  for (Py_ssize_t cursor = 0; added && known->second && PyDict_Next(dict, &cursor, &key, nullptr) != 0;) {
    known->second = is_plain_key(key);
  }
  return known->second;
}

std::optional<Seen> Evidence::dict_item(Seen dict, PyObject* key, Cause cause) {
  const bool repeats = repeats_lookups();
  if ((repeats || DictWatch::is_too_busy(dict.object)) && PyUnicode_CheckExact(key) &&
      cpython::has_only_text_keys(dict.object)) {
    // The caller may have counted on a watch to report the dict's death. See `known_dict`.
    if (!repeats && !dict.anchored) typed(dict);
    return probe({find_text, dict.object, key, nullptr}, body_of(dict), cause);
  }
  if (repeats) return std::nullopt;
  if (is_plain_key(key) && has_plain_keys(dict.object)) {
    const Py_hash_t hash = PyObject_Hash(key);
    if (hash == -1) {
      PyErr_Clear();
      return std::nullopt;
    }
    const Seen value{PyDict_GetItemWithError(dict.object, key), watch(dict, Interest::In::key, hash, cause)};
    return stored(dict.object, key, value, cause);
  }
  // A key's hash may not change while it is in a dict, so the lookup finds the key that is there.
  PyObject* value = find_identical(dict.object, key);
  if (value == nullptr) return std::nullopt;
  return stored(dict.object, key, {value, watch(dict, Interest::In::everything, 0, cause)}, cause);
}

Seen Evidence::dict_key_at(Seen dict, PyObject* index) {
  if (repeats_lookups()) {
    return probe({find_at<true>, dict.object, index, nullptr}, body_of(dict), Cause::dict);
  }
  return {find_at<true>(dict.object, index), watch(dict, Interest::In::keys, 0, Cause::dict)};
}

Seen Evidence::dict_value_at(Seen dict, PyObject* index) {
  if (repeats_lookups()) {
    return probe({find_at<false>, dict.object, index, nullptr}, body_of(dict), Cause::dict);
  }
  PyObject* key = dict_key_at(dict, index).object;
  const uint32_t level = key != nullptr && (PyUnicode_CheckExact(key) || PyLong_CheckExact(key))
                             ? watch(dict, Interest::In::key, PyObject_Hash(key), Cause::dict)
                             : watch(dict, Interest::In::everything, 0, Cause::dict);
  return stored(dict.object, key, {find_at<false>(dict.object, index), level}, Cause::dict);
}

std::optional<Seen> Evidence::instance_dict(Seen seen, bool lazily) {
  // Assigning to `__class__` keeps the layout, so an anchored object's slot stays where it is.
  const uint32_t body = seen.anchored ? seen.level : typed(seen).body;
  // This turns inline values into a real dict, which every later store then goes through.
  PyObject** slot = _PyObject_GetDictPtr(seen.object);
  if (slot == nullptr) {
    PyTypeObject* type = Py_TYPE(seen.object);
    const bool has_none = type->tp_dictoffset == 0 && PyType_HasFeature(type, Py_TPFLAGS_MANAGED_DICT) == 0;
    return has_none ? std::optional(Seen{}) : std::nullopt;
  }
  if (Py_TYPE(seen.object)->tp_dictoffset < -1 && Py_TYPE(seen.object)->tp_itemsize != 0 && !seen.anchored) {
    return std::nullopt;  // the slot's place depends on the object's size
  }
  // A builtin class keeps its dict elsewhere, and must not be given another.
  if (*slot == nullptr && !lazily && !PyType_Check(seen.object))
    Ref::checked(PyObject_GenericGetDict(seen.object, nullptr));
  poll(static_cast<const void*>(slot), body);
  if (*slot == nullptr) return Seen{};
  if (cpython::version_lags(seen.object)) lagging_dicts_.insert(*slot);
  return Seen{*slot, body + 1, false};
}

Seen Evidence::type_dict(Seen type) { return {cpython::type_dict(as_type(type.object)), anchor(type).level}; }

void Evidence::same_mro(Seen type) {
  const Seen mro = follow(&as_type(type.object)->tp_mro, type.level, Cause::type);
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(mro.object); ++i) anchor(sequence_item(mro, i));
}

std::optional<Seen> Evidence::type_lookup(Seen type, PyObject* name, PyObject* after) {
  type = anchor(type);
  PyTypeObject* object = as_type(type.object);
  if (object->tp_mro == nullptr) return std::nullopt;
  // The tag vouches for the MRO and for what is absent from it. A value also rests on its dict, since
  // CPython may free the old value before it changes the tag.
  const bool mutable_type = cpython::is_heap_type(object);
  const bool tagged = mutable_type && !busy_ && cpython::assign_version_tag(object);
  const uint32_t level = type.level + 1;
  if (tagged) {
    poll(&object->tp_version_tag, type.level, Cause::type, true);
  } else if (mutable_type) {
    same_mro(type);
  }
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(object->tp_mro); ++i) {
    PyObject* base = PyTuple_GET_ITEM(object->tp_mro, i);
    if (after != nullptr) {
      if (base == after) after = nullptr;
      continue;
    }
    PyObject* dict = cpython::type_dict(as_type(base));
    if (!has_plain_keys(dict)) return std::nullopt;
    PyObject* value = PyDict_GetItemWithError(dict, name);
    if (!cpython::is_heap_type(as_type(base))) {
      if (value != nullptr) return own(Ref::borrow(value));
    } else if (value != nullptr || !tagged) {
      const auto item = dict_item({dict, level, true}, name, Cause::type);
      if (!item || item->object != nullptr) return item;
    }
  }
  return after == nullptr ? std::optional(Seen{}) : std::nullopt;
}

}  // namespace tripguard
