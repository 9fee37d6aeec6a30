// A bounded map that forgets what has not been asked for lately.
#pragma once

#include <algorithm>
#include <cstdint>
#include <unordered_map>

namespace tripguard {

// Idleness is measured against the size of the map, so that any number of keys up to the capacity
// survives being used in turn. Destroying a Value must not re-enter the map.
template <typename Value>
class RecentMap {
 public:
  static constexpr size_t kCapacity = 2048;

  // Null if the key is absent.
  Value* find(uint64_t key) {
    ++clock_;
    if (last_ == nullptr || last_key_ != key) {
      const auto found = slots_.find(key);
      if (found == slots_.end()) return nullptr;
      last_ = &found->second;
      last_key_ = key;
    }
    last_->used = clock_;
    return &last_->value;
  }

  // Adds the key if it is absent. `expired(value, idle)` says which of the others to drop.
  template <typename Expired>
  Value& at(uint64_t key, Expired expired) {
    if (slots_.size() >= next_sweep_) sweep(expired);
    Slot& slot = slots_[key];
    slot.used = clock_;
    return slot.value;
  }

  void clear() {
    last_ = nullptr;
    slots_ = {};
    next_sweep_ = kFirstSweep;
  }

  [[nodiscard]] size_t size() const { return slots_.size(); }

 private:
  static constexpr size_t kFirstSweep = 4;
  struct Slot {
    Value value{};
    uint64_t used = 0;
  };

  template <typename Expired>
  void sweep(Expired expired) {
    const uint64_t patience = slots_.size() >= kCapacity ? kCapacity / 2 : (2 * slots_.size()) + 64;
    last_ = nullptr;
    std::erase_if(slots_, [&](const auto& item) {
      return expired(item.second.value, clock_ - item.second.used > patience);
    });
    next_sweep_ = std::min(kCapacity, (2 * slots_.size()) + kFirstSweep);
  }

  Slot* last_ = nullptr;
  uint64_t last_key_ = 0;
  uint64_t clock_ = 0;
  size_t next_sweep_ = kFirstSweep;
  std::unordered_map<uint64_t, Slot> slots_;
};

}  // namespace tripguard
