// What a call has noted for the calls that it makes.
#pragma once

#include <algorithm>
#include <vector>

#include "base/cpython.h"
#include "base/shared.h"
#include "base/state.h"

namespace tripguard {

template <typename T>
struct Noted {
  const void* stack;
  uint64_t serial;
  T value;
};
template <typename T>
struct NotedValues : std::vector<Noted<T>> {};

// Makes a value the innermost one of its type on this Python stack, until the end of the scope.
//
// Do not save and restore a thread-local variable instead. Greenlets share a thread, and their calls need not
// nest: if A begins, B begins and A ends, then B's end restores A's value, which is gone.
template <typename T>
class InProgress : NonMovable {
 public:
  explicit InProgress(T value) { all().push_back({cpython::current_stack(), serial_, value}); }
  ~InProgress() {
    const auto own =
        std::find_if(all().rbegin(), all().rend(), [&](const Noted<T>& it) { return it.serial == serial_; });
    all().erase(std::next(own).base());
  }

  // Both are empty if there is none.
  static std::optional<T> innermost() {
    return innermost([](const T& /*value*/) { return true; });
  }
  template <typename Test>
  static std::optional<T> innermost(Test test) {
    const void* stack = all().empty() ? nullptr : cpython::current_stack();
    for (auto it = all().rbegin(); it != all().rend(); ++it) {
      if (it->stack == stack && test(it->value)) return it->value;
    }
    return std::nullopt;
  }
  // Whether another thread or greenlet has one.
  static bool is_elsewhere() {
    const void* stack = cpython::current_stack();
    return std::ranges::any_of(all(), [&](const Noted<T>& it) { return it.stack != stack; });
  }

 private:
  static NotedValues<T>& all() { return *std::get<Lazy<NotedValues<T>>>(state.in_progress); }
  uint64_t serial_ = next_serial();
};

}  // namespace tripguard
