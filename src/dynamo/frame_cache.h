// The entries of a frame that Dynamo has compiled: the cache's own, with the code that each one runs.
#pragma once

#include "cache/entry.h"

namespace tripguard {

class FrameEntry final : public Entry {
 public:
  using Entry::Entry;

  // Raises TypeError for an entry of another class.
  static FrameEntry& from(Entry& entry) {
    auto* found = dynamic_cast<FrameEntry*>(&entry);
    if (found == nullptr) raise(PyExc_TypeError, "expected the entry of a frame");
    return *found;
  }

  void retire() override {
    const Ref dying = std::move(code);  // it can run Python as it dies, so that waits until the end
    Entry::retire();
  }

  Ref code;           // what a direct call runs
  uint64_t feed = 0;  // names the bytecode that takes this entry's outputs, if there is any
  Conversion conversion;
};

class FrameCache final : public Cache {
 public:
  void add(const Rc<Entry>& entry) override { Cache::add(Rc<Entry>(&FrameEntry::from(*entry))); }

  Rc<FrameEntry> look_up(Check& check) { return Rc(static_cast<FrameEntry*>(find(check).get())); }

  // PyTorch's own lookup has picked one of the entries, and none has missed since.
  bool confirmed = false;
  // A lookup that PyTorch did not see has changed the order.
  bool reordered = false;
};

}  // namespace tripguard
