// Rules out most of a cache's entries without walking their trees. Each entry remembers the guards that
// failed last time, and those are tried first, since the entries of one function mostly differ in the same
// few values.
#pragma once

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
  void read(const EntryKey& key);
  // Runs no Python. False unless `key` is computed in the same way as the one that was last read.
  [[nodiscard]] bool rules_out(const EntryKey& key) const {
    return key.route == read_.route && key.discriminant.read == read_.discriminant.read &&
           key.discriminant.number != read_.discriminant.number;
  }

 private:
  void follow(const Rc<const Route>& route);

  Scope& scope_;
  Rc<const Route> route_;
  Ref value_;
  EntryKey read_;
};

}  // namespace tripguard
