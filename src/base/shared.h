// Reference counting for engine objects. The GIL serialises it, so it needs no atomics.
#pragma once

#include <cstdint>
#include <utility>

namespace tripguard {

class Pinned {
 public:
  Pinned() = default;
  Pinned(const Pinned&) = delete;
  Pinned(Pinned&&) = delete;
  Pinned& operator=(const Pinned&) = delete;
  Pinned& operator=(Pinned&&) = delete;

 protected:
  ~Pinned() = default;
};

class Shared : Pinned {
 public:
  virtual ~Shared() = default;
  void retain() const { ++owners_; }
  void release() const {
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

// One instance for the process, never destroyed: at exit it may outlive the interpreter.
template <typename T>
T& immortal() {
  static T* const instance = new T();
  return *instance;
}

inline uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9E3779B97F4A7C15ULL;
  return hash ^ (hash >> 29U);
}

inline uint64_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

}  // namespace tripguard
