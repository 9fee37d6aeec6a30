// A guard tree, with all that has been learned from checking it.
#pragma once

#include <vector>

#include "cache/meter.h"
#include "cache/prefilter.h"
#include "witness/check.h"

namespace tripguard {

class Cache;

class Entry : public RefCounted {
 public:
  explicit Entry(Rc<const Tree> tree) : tree_(std::move(tree)) {}

  // Tries the guards that failed lately, and then the tree. A retired entry never passes.
  bool passes(Check& check, Prefilter& prefilter);

  // Lets go of the tree and leaves the cache.
  virtual void retire();
  [[nodiscard]] const Rc<const Tree>& tree() const { return tree_; }

  Ref oracle;  // called with the locals under `verify`: it must be true wherever the entry passes
  Cache* cache = nullptr;
  Rc<Meter> meter;
  bool has_passed = false;

 private:
  friend Cache;

  static constexpr uint8_t kPassesUntilForgotten = 8;
  static constexpr size_t kMostFailedGuards = 3;

  bool verified(Check& check, const Tree& tree, bool verdict);
  void remember(const Tree& tree, const Failure& failure);

  uint8_t passes_left_ = 0;  // after this many more passes, the failed guards are no longer tried first
  uint64_t used_at_ = 0;     // on its cache's clock
  std::vector<FailedGuard> failed_guards_;
  Rc<const Tree> tree_;
  RelationPlans plans_;
  InstanceCount<Counted::entries> instance_count_;
};

// The entries of one function. They are tried in the order of their last use, the latest first.
class Cache : public RefCounted {
 public:
  ~Cache() override;

  virtual void add(const Rc<Entry>& entry);
  void remove(const Entry& entry);
  void promote(Entry& entry);
  [[nodiscard]] const Entry* latest() const { return latest_; }
  [[nodiscard]] std::vector<Rc<Entry>> entries() const;  // in the order in which they are tried

  // The first entry that passes, among those before `end`. The order is left as it is. Only a whole lookup,
  // with no `end`, is timed for a profile.
  Rc<Entry> find(Check& check, const Entry* end = nullptr);

 private:
  friend Entry;

  // A search passes over most entries by their keys, without touching them.
  struct Slot {
    EntryKey key;
    Rc<Entry> entry;
  };

  Rc<Entry> search(Check& check, const Entry* end);
  void gather(Prefilter& prefilter, std::vector<Rc<Entry>>& candidates) const;
  static void sort_by_use(std::vector<Rc<Entry>>& entries);
  std::vector<Slot>::iterator slot_of(const Entry& entry);

  std::vector<Slot> slots_;  // the newest first. A hit moves nothing, however many there are
  Entry* latest_ = nullptr;
  uint64_t clock_ = 0;
};

// Adds a finished check to the counters.
inline void count(const Check& check) {
  ++state.counters.checks;
  if (check.was_fast()) ++state.counters.fast_checks;
}

}  // namespace tripguard
