// The per-call path of the library's cache.
#pragma once

#include "base/native_type.h"
#include "cache/entry.h"

namespace tripguard {

// A cache, with a value for each entry. The values are in a dict, where the collector can see them.
struct Memo {
  Rc<Cache> cache;
  Ref values;  // by the entry's address

  // Null on a miss.
  [[nodiscard]] Ref find(Scope& scope) const;
};

// `lookup(locals, default)`
struct MemoLookup {
  static constexpr const char* kName = "tripguard._core.MemoLookup";
  Memo memo;

  [[nodiscard]] Ref call(Call call) const;
  [[nodiscard]] std::array<PyObject*, 1> references() const { return {memo.values.get()}; }
};

// Binds its arguments to all but the first parameter of `function`, finds the value for them, and calls it
// with them, defaults included. `miss` takes the call as it came if there is no such value.
struct MemoCall {
  static constexpr const char* kName = "tripguard._core.MemoCall";
  Memo memo;
  Ref function;
  Ref miss;

  [[nodiscard]] Ref call(Call call) const;
  [[nodiscard]] std::array<PyObject*, 3> references() const {
    return {memo.values.get(), function.get(), miss.get()};
  }
};

}  // namespace tripguard
