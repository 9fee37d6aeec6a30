// Follows PyTorch's storages without keeping their memory alive.
//
// A weak reference keeps only the StorageImpl, a hundred bytes, so its fields can always be read. When the
// last tensor goes, PyTorch frees the memory and clears the pointer to it.
#pragma once

#include <cstdint>
#include <utility>
#include <vector>

#include "watch/facts.h"

namespace tripguard {

// `_graphs/probing.py` proves these offsets before any graph is guarded. Nothing here needs the GIL.
class WeakStorage {
 public:
  // The caller must hold a reference, strong or weak, to this StorageImpl.
  explicit WeakStorage(const char* impl);
  WeakStorage(WeakStorage&& other) noexcept : impl_(std::exchange(other.impl_, nullptr)) {}
  WeakStorage(const WeakStorage&) = delete;
  WeakStorage& operator=(const WeakStorage&) = delete;
  WeakStorage& operator=(WeakStorage&&) = delete;
  ~WeakStorage();

  static uint64_t data_of(const char* impl) { return read_word(impl + kData); }
  static uint64_t bytes_of(const char* impl) { return read_word(impl + kBytes); }

  // Who frees the memory.
  enum class Tenure : uint8_t {
    owned,     // this storage does
    shared,    // it tells another owner when it goes, as a DLPack tensor does
    borrowed,  // it has only the address
  };
  static Tenure tenure_of(const char* impl);

  [[nodiscard]] const char* impl() const { return impl_; }
  [[nodiscard]] bool is_alive() const { return static_cast<uint32_t>(read_word(impl_ + kCounts)) != 0; }

 private:
  static constexpr size_t kCounts = 8;  // 32 bits of strong references, 31 of weak ones, and a flag
  static constexpr size_t kData = 16;
  static constexpr size_t kContext = 32;
  static constexpr size_t kBytes = 48;
  static constexpr size_t kIsResizable = 57;

  const char* impl_;
};

// Some storages, each with the memory that it must go on having.
class Storages : NonMovable {
 public:
  void add(const char* impl, uint64_t data, uint64_t bytes) {
    rows_.push_back({WeakStorage(impl), data, bytes});
  }
  [[nodiscard]] bool holds() const;
  [[nodiscard]] const WeakStorage& at(size_t index) const { return rows_.at(index).storage; }

 private:
  struct Row {
    WeakStorage storage;
    uint64_t data;
    uint64_t bytes;
  };
  std::vector<Row> rows_;
};

}  // namespace tripguard
