// The process's one dict watcher, and who listens to it.
#pragma once

#include <cstdint>
#include <vector>

#include "base/ref.h"
#include "base/shared.h"
#include "base/state.h"

namespace tripguard {

// One reason to care about one dict. Each is also touched when the dict is cleared or freed.
struct Interest {
  enum class In : uint8_t {
    keys,        // any key is added or removed
    everything,  // any write
    key,         // a write under a key with this hash
  };
  PyObject* dict;
  Py_hash_t hash;
  uint32_t origin;
  In in;
  Cause cause;
  bool touched = false;
};

// Listens for a fixed set of interests. It keeps no dict alive.
class DictWatch : NonMovable {
 public:
  explicit DictWatch(std::vector<Interest> interests);
  ~DictWatch();

  // False where dicts cannot be watched: on 3.11 and 3.13.0, and when no watcher id is left.
  static bool available();
  static size_t watched_dicts();
  // Whether this dict was written to so often that a witness should repeat its lookups there instead.
  static bool is_too_busy(PyObject* dict);

  // Hears of each change to a watched dict, under the rules of a watcher: it runs no Python.
  enum class Change : uint8_t { value, key, all, freed };
  using Listener = void (*)(Change change, PyObject* dict, PyObject* key) noexcept;
  static void set_listener(Listener listener);

  // One way: once dirty, always dirty. Set before the dict changes.
  [[nodiscard]] bool dirty() const { return dirty_; }
  [[nodiscard]] const std::vector<Interest>& interests() const { return interests_; }

 private:
  friend class Watcher;
  // The interests in one dict. All subscriptions to a dict form a list.
  struct Subscription {
    DictWatch* watch;
    Subscription* next;
    Subscription** previous;  // null once the dict is freed
    uint32_t begin;
    uint32_t end;
  };

  bool dirty_ = false;
  std::vector<Interest> interests_;
  std::vector<Subscription> subscriptions_;
};

}  // namespace tripguard
