// Reads Python objects, and notes what would have to change for a read to give another result.
#pragma once

#include <array>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "base/cpython.h"
#include "base/no_python.h"
#include "watch/facts.h"

namespace tripguard {

// An object that the facts so far lead to, or the proven absence of one.
struct Seen {
  PyObject* object = nullptr;
  // The first level at which its header may be read.
  uint32_t level = 0;
  // The facts imply that it is the very same object. If not, only its address is known: another
  // object may have come to live there, so whatever is relied on must be polled. The methods of
  // Evidence see to that, so a guard needs this only to compare addresses itself.
  bool anchored = true;
};

// Nothing here runs Python code, so the objects cannot change while evidence is gathered.
class Evidence : NonMovable {
 public:
  struct Typed {
    Seen type;      // always anchored
    uint32_t body;  // the first level at which the object's own fields may be read
  };
  using Mark = std::array<size_t, 5>;

  // Names the step or guard that relies on the next facts. A `busy` one reads a dict or class that is often
  // written to under other keys, so it repeats its lookups instead of trusting a watcher or a version tag.
  Mark begin(uint32_t origin, bool busy);
  // Forgets the facts since `mark`, when they led to nothing provable.
  void abandon(const Mark& mark);
  Facts take() { return std::move(facts_); }

  // This machine word stays as it is now. `level` is the first at which it may be read.
  void poll(const void* word, uint32_t level, Cause cause = Cause::object, bool tag = false);
  void poll(const void* words, const Pattern& pattern, uint32_t level);
  // The calling thread goes on seeing a tensor's `own` dispatch keys as `effective`.
  void require_keys(uint64_t own, uint64_t effective);

  // The object that a witness is for. Only its address is checked, so only a constant is anchored.
  Seen root(PyObject* object);
  // The object in a slot that owns it.
  Seen follow(PyObject* const* slot, uint32_t level, Cause cause = Cause::object);
  // Keeps a constant alive.
  Seen own(Ref constant);
  // Anchors a class or a code object, by a weak reference.
  Seen anchor(Seen seen);
  // What a weak reference leads to, or None.
  Seen referent(Seen weakref);

  // The address of the object's class stays the same.
  void same_class(Seen seen);
  // The same, and the class is anchored. A guard that tests a type, or reads a field, starts with this.
  Typed typed(Seen seen);

  // The object, which is a dict, stays one. This is cheaper than typed(), and leaves its class open.
  void known_dict(Seen seen);

  // For all of these, the caller has made sure that the container stays of the right type.
  Py_ssize_t sequence_size(Seen sequence);
  Seen sequence_item(Seen sequence, Py_ssize_t index);
  Py_ssize_t dict_size(Seen dict);
  // Empty if the lookup could run Python. `key` must outlive the witness.
  std::optional<Seen> dict_item(Seen dict, PyObject* key, Cause cause = Cause::dict);
  // `index` is an int that outlives the witness.
  Seen dict_key_at(Seen dict, PyObject* index);
  Seen dict_value_at(Seen dict, PyObject* index);
  // No key is added or removed. False if that cannot be vouched for.
  bool same_keys(Seen dict);
  // Nothing at all is written. False if that cannot be vouched for.
  bool same_items(Seen dict);

  // The object's `__dict__`. With `lazily`, one that does not exist yet is not made.
  std::optional<Seen> instance_dict(Seen seen, bool lazily = false);
  // The dict of a class, without its bases.
  Seen type_dict(Seen type);
  // The attribute that the MRO of `type` gives, starting behind the class `after` if there is one.
  std::optional<Seen> type_lookup(Seen type, PyObject* name, PyObject* after = nullptr);

  // Code objects that stood in the way only because they had not been translated yet.
  std::vector<Ref> untranslated;

 private:
  [[nodiscard]] bool repeats_lookups() const;
  [[nodiscard]] bool may_lag(PyObject* dict) const;
  // A dict's value, made safe against a version tag that changes only after the value is freed.
  Seen stored(PyObject* dict, PyObject* key, Seen value, Cause cause);
  [[nodiscard]] static bool ignored(Cause cause);
  Seen unanchored(PyObject* object, uint32_t level);
  Seen probe(Probe probe, uint32_t level, Cause cause);
  // Returns the level at which the dict's values may be read.
  uint32_t watch(Seen dict, Interest::In in, Py_hash_t hash, Cause cause);
  bool has_plain_keys(PyObject* dict);
  void same_mro(Seen type);

  Facts facts_;
  uint32_t origin_ = 0;
  bool busy_ = false;
  std::unordered_map<PyObject*, bool> plain_keyed_dicts_;
  std::unordered_set<PyObject*> lagging_dicts_;
  std::unordered_map<PyObject*, PyObject*> weakrefs_;
  cpython::CollectorPause pause_;
  NoPython claim_{"the recording of a witness"};
};

}  // namespace tripguard
