#include "capture/storages.h"

namespace tripguard {
namespace {

constexpr uint64_t kOneWeak = uint64_t{1} << 32U;
constexpr uint64_t kAllWeak = uint64_t{0x7FFFFFFF} << 32U;

uint64_t* word_at(const char* address) { return reinterpret_cast<uint64_t*>(const_cast<char*>(address)); }

}  // namespace

WeakStorage::WeakStorage(const char* impl) : impl_(impl) {
  __atomic_fetch_add(word_at(impl_ + kCounts), kOneWeak, __ATOMIC_RELAXED);
}

// The last weak reference deletes the object, by the second of its virtual functions in the Itanium ABI.
WeakStorage::~WeakStorage() {
  if (impl_ == nullptr) return;
  if ((__atomic_sub_fetch(word_at(impl_ + kCounts), kOneWeak, __ATOMIC_ACQ_REL) & kAllWeak) != 0) return;
  using Destructor = void (*)(const void*);
  (*reinterpret_cast<const Destructor* const*>(impl_))[1](impl_);
}

WeakStorage::Tenure WeakStorage::tenure_of(const char* impl) {
  const uint64_t context = read_word(impl + kContext);  // what the deleter is called with
  if (context == 0) return Tenure::borrowed;
  return impl[kIsResizable] != 0 || context == data_of(impl) ? Tenure::owned : Tenure::shared;
}

// No branch depends on a load, so the processor keeps many misses in flight.
bool Storages::holds() const {
  uint64_t difference = 0;
  for (const Row& row : rows_) {
    difference |= WeakStorage::data_of(row.storage.impl()) ^ row.data;
    difference |= static_cast<uint64_t>(WeakStorage::bytes_of(row.storage.impl()) < row.bytes);
  }
  return difference == 0;
}

}  // namespace tripguard
