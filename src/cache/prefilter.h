// Rules out most of a cache's entries without walking their trees. Each entry remembers the guards that
// failed last time, and those are tried first, since the entries of one function mostly differ in the same
// few values.
#pragma once

#include <array>
#include <vector>

#include "guard/tree.h"

namespace tripguard {

// The steps from the scope to one value. The guards on the values in between run too, so that no step meets
// an object that the tree would have kept from it.
struct Route final : RefCounted {
  struct Hop {
    Rc<const Step> step;
    std::vector<Rc<const Guard>> guards;
    bool operator==(const Hop&) const = default;
  };
  std::vector<Hop> hops;
};

struct FailedGuard {
  // The failure must be that of a step or a guard.
  FailedGuard(const Tree& tree, const Failure& failure);

  Rc<const Route> route;
  Rc<const Guard> guard;  // null if the last step failed
};

// A failed guard reduced to one number, such as a hash of the sizes that the entry wants. It is small, so a
// cache keeps one for each entry in an array, and compares them without touching the entries.
struct EntryKey {
  Rc<const Route> route;
  Discriminant discriminant;
};

// Tests the failed guards of entries for one call. Entries that differ in one value share a route, which is
// followed once.
class Prefilter {
 public:
  explicit Prefilter(Scope& scope) : scope_(scope) {}
  bool rules_out(const FailedGuard& failed);

  // Computes this call's number, in the way that `key` was computed. Python may run.
  void read(EntryKey key);
  // Whether `key` has a number, this call's has not been computed in that way, and there is room for it.
  [[nodiscard]] bool can_read(const EntryKey& key) const {
    return reads_ < kMostReads && key.discriminant.read != nullptr && reading_for(key) == nullptr;
  }
  // Runs no Python. False unless `key` is computed in the same way as one that was read.
  [[nodiscard]] bool rules_out(const EntryKey& key) const {
    const Reading* reading = reading_for(key);
    return reading != nullptr && reading->has_number &&
           reading->key.discriminant.number != key.discriminant.number;
  }

 private:
  static constexpr size_t kMostReads =
      2;  // entries may differ in two values, such as a layer's index and a size

  struct Reading {
    EntryKey key;
    bool has_number = false;
  };

  void follow(const Rc<const Route>& route);
  [[nodiscard]] const Reading* reading_for(const EntryKey& key) const {
    for (const Reading& it : readings_) {
      if (it.key.route == key.route && it.key.discriminant.read == key.discriminant.read) return &it;
    }
    return nullptr;
  }

  Scope& scope_;
  Rc<const Route> route_;
  Ref value_;
  std::array<Reading, kMostReads> readings_;
  size_t reads_ = 0;
};

}  // namespace tripguard
