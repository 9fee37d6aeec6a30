// The entries of a frame that Dynamo has compiled: the cache's own, with the code that each one runs.
#pragma once

#include "cache/entry.h"

namespace tripguard {

class FrameEntry final : public Entry {
 public:
  using Entry::Entry;
  ~FrameEntry() override { take_spare_function(); }

  // Raises TypeError for an entry of another class.
  static FrameEntry& from(Entry& entry) {
    auto* found = dynamic_cast<FrameEntry*>(&entry);
    if (found == nullptr) raise(PyExc_TypeError, "expected the entry of a frame");
    return *found;
  }

  void retire() override {
    // These can run Python as they die, so that waits until the end.
    const auto dying = std::tuple(std::move(code), std::move(suits_stock), take_spare_function());
    Entry::retire();
  }

  // Null if there is none. Its globals, closure and defaults are for the caller to fill in.
  Ref take_spare_function() {
    if (spare_function_) PyObject_GC_Track(spare_function_.get());
    return std::move(spare_function_);
  }
  [[nodiscard]] bool wants_spare_function() const { return code && !spare_function_; }
  void keep_spare_function(Ref function) {
    PyObject_GC_UnTrack(function.get());  // so that nothing finds it while it is empty
    spare_function_ = std::move(function);
  }

  uint64_t frame_code = 0;     // the address of the code that it was compiled from
  Ref code;                    // what a direct call runs
  bool ends_the_call = false;  // the code has no graph break, so it needs nothing of the compiler
  Ref feed;                    // the Feed through which the code takes this entry's outputs, if there is one
  Conversion conversion;
  Ref suits_stock;  // (locals) -> whether they fail none but strict guards

 private:
  Ref spare_function_;  // see EntryFunction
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
