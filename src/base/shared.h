// Reference counting for engine objects. The GIL serialises it, so it needs no atomics.
#pragma once

#include <cassert>
#include <cstdint>
#include <utility>

namespace tripguard {

// A base for classes whose address must stay the same.
class NonMovable {
 public:
  NonMovable() = default;
  NonMovable(const NonMovable&) = delete;
  NonMovable(NonMovable&&) = delete;
  NonMovable& operator=(const NonMovable&) = delete;
  NonMovable& operator=(NonMovable&&) = delete;

 protected:
  ~NonMovable() = default;
};

class RefCounted : NonMovable {
 public:
  virtual ~RefCounted() = default;
  void retain() const { ++owners_; }
  void release() const {
    assert(owners_ > 0);
    if (--owners_ == 0) destroy();
  }

 private:
  void destroy() const;
  mutable uint32_t owners_ = 0;
};

template <typename T>
class Rc {
 public:
  Rc() = default;
  explicit Rc(T* object) : object_(object) {
    if (object_ != nullptr) object_->retain();
  }
  Rc(const Rc& other) : Rc(other.object_) {}
  template <typename U>
  Rc(const Rc<U>& other) : Rc(other.get()) {}  // NOLINT(google-explicit-constructor): converts as pointers do
  Rc(Rc&& other) noexcept : object_(std::exchange(other.object_, nullptr)) {}
  Rc& operator=(Rc other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Rc() {
    if (object_ != nullptr) object_->release();
  }

  [[nodiscard]] T* get() const { return object_; }
  T* operator->() const { return object_; }
  T& operator*() const { return *object_; }
  explicit operator bool() const { return object_ != nullptr; }
  bool operator==(const Rc&) const = default;

 private:
  T* object_ = nullptr;
};

template <typename T, typename... Arguments>
Rc<T> make(Arguments&&... arguments) {
  return Rc<T>(new T(std::forward<Arguments>(arguments)...));
}

inline uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9E3779B97F4A7C15ULL;
  return hash ^ (hash >> 29U);
}

inline uint64_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

}  // namespace tripguard
