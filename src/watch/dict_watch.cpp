#include "watch/dict_watch.h"

#include <algorithm>
#include <memory>
#include <span>
#include <tuple>
#include <unordered_map>
#include <unordered_set>

#include "base/cpython.h"
#include "base/no_python.h"

namespace tripguard {

class Watcher {
 public:
  using Subscription = DictWatch::Subscription;

  DictWatch::Listener listener = nullptr;

  [[nodiscard]] bool available() const { return id_ >= 0; }
  [[nodiscard]] size_t size() const { return dicts_.size(); }
  [[nodiscard]] bool is_too_busy(PyObject* dict) const { return too_busy_.contains(dict); }

  void subscribe(PyObject* dict, Subscription& subscription) {
    Watched& watched = dicts_[dict];
    if (watched.first == nullptr) set_watched(dict, true);
    subscription.next = watched.first;
    subscription.previous = &watched.first;
    if (watched.first != nullptr) watched.first->previous = &subscription.next;
    watched.first = &subscription;
    if (watched.writes) watched.writes->want(interests_of(subscription));
  }

  void unsubscribe(PyObject* dict, const Subscription& subscription) {
    if (subscription.previous == nullptr) return;
    *subscription.previous = subscription.next;
    if (subscription.next != nullptr) {
      subscription.next->previous = subscription.previous;
    } else {
      release_if_unwanted(dict);
    }
  }

 private:
  // Lets a write that nobody cares about cost the same, however many subscribe to its dict.
  struct Writes {
    // What the interests that have not been touched yet are in.
    std::unordered_set<Py_hash_t> hashes;
    bool keys = false;
    bool everything = false;
    uint32_t ignored = 0;  // since `checks` was noted
    uint64_t checks = state.counters.checks;

    void want(std::span<const Interest> interests) {
      for (const Interest& interest : interests) {
        if (interest.in == Interest::In::key) hashes.insert(interest.hash);
        keys |= interest.in == Interest::In::keys;
        everything |= interest.in == Interest::In::everything;
      }
    }
  };
  struct Watched {
    Subscription* first = nullptr;
    std::unique_ptr<Writes> writes;  // null until the first one
  };

  static std::span<Interest> interests_of(const Subscription& subscription) {
    return std::span(subscription.watch->interests_)
        .subspan(subscription.begin, subscription.end - subscription.begin);
  }

  // Watching is one bit on the dict, so only the last subscriber may clear it.
  void release_if_unwanted(PyObject* dict) {
    const auto found = dicts_.find(dict);
    if (found == dicts_.end() || found->second.first != nullptr) return;
    dicts_.erase(found);
    set_watched(dict, false);
  }

#if PY_VERSION_HEX >= 0x030C0000
  static int add_watcher() {
    if (Py_Version >> 8U == 0x030D00) return -1;  // 3.13.0 misses stores to instance attributes
    const int id = PyDict_AddWatcher(on_event);
    if (id < 0) PyErr_Clear();
    return id;
  }

  void set_watched(PyObject* dict, bool watched) const {
    // These fail only late in finalisation, when the interpreter has dropped its watchers.
    PyObject* raised = PyErr_GetRaisedException();
    (watched ? PyDict_Watch : PyDict_Unwatch)(id_, dict);
    PyErr_SetRaisedException(raised);
  }

  // Empty for a write that may be under any key. Hashing a key of another type could run Python.
  static std::optional<Py_hash_t> hash_of(PyObject* key) {
    if (key == nullptr || !(PyUnicode_CheckExact(key) || PyLong_CheckExact(key))) return std::nullopt;
    return PyObject_Hash(key);
  }

  static void touch(const Subscription& subscription, PyDict_WatchEvent event,
                    std::optional<Py_hash_t> hash) {
    const std::span<Interest> interests = interests_of(subscription);
    const auto mark = [&](Interest& interest) { interest.touched = subscription.watch->dirty_ = true; };
    auto it = interests.begin();
    for (; it != interests.end() && (it->in != Interest::In::key || !hash); ++it) {
      if (it->in != Interest::In::keys || event != PyDict_EVENT_MODIFIED) mark(*it);
    }
    if (hash)
      std::ranges::for_each(std::ranges::equal_range(it, interests.end(), *hash, {}, &Interest::hash), mark);
  }

  // Whether the write touches an interest for the first time. The caller must then touch them all.
  static bool is_news(Watched& watched, PyDict_WatchEvent event, std::optional<Py_hash_t> hash) {
    if (!watched.writes) {
      watched.writes = std::make_unique<Writes>();
      for (const Subscription* it = watched.first; it != nullptr; it = it->next) {
        watched.writes->want(interests_of(*it));
      }
    }
    Writes& writes = *watched.writes;
    bool is_wanted = std::exchange(writes.everything, false);
    if (event != PyDict_EVENT_MODIFIED) is_wanted |= std::exchange(writes.keys, false);
    if (hash) return writes.hashes.erase(*hash) != 0 || is_wanted;
    if (writes.hashes.empty()) return is_wanted;
    writes.hashes.clear();
    return true;
  }

  // CPython's call of a watcher costs about as much as the write itself. So where writes far outnumber
  // checks, as for a counter among a module's globals, we end the witnesses and stop watching.
  void note_ignored_write(PyObject* dict, Watched& watched) {
    constexpr uint32_t kWrites = 4096;
    constexpr uint32_t kWritesPerCheck = 32;
    constexpr size_t kMostBusyDicts = 1024;
    Writes& writes = *watched.writes;
    if (++writes.ignored < kWrites) return;
    writes.ignored = 0;
    const uint64_t checks = state.counters.checks - std::exchange(writes.checks, state.counters.checks);
    if (checks > kWrites / kWritesPerCheck || listener != nullptr || !cpython::has_only_text_keys(dict) ||
        too_busy_.size() == kMostBusyDicts || !too_busy_.insert(dict).second) {
      return;
    }
    for (Subscription* it = std::exchange(watched.first, nullptr); it != nullptr; it = it->next) {
      it->watch->dirty_ = true;
      it->previous = nullptr;
    }
    // On 3.12 the write that is under way would set the dict's bit again.
    const auto release = [](void* given_up) {
      state.watcher->release_if_unwanted(static_cast<PyObject*>(given_up));
      return 0;
    };
    Py_AddPendingCall(release, dict);
  }

  // Sets flags only: it never runs Python, drops a reference or raises.
  static int on_event(PyDict_WatchEvent event, PyObject* dict, PyObject* key, PyObject* /*value*/) noexcept {
    const NoPython claim("a dict watcher");
    Watcher& self = *state.watcher;
    const auto found = self.dicts_.find(dict);
    if (found == self.dicts_.end()) return 0;
    const bool is_freed = event == PyDict_EVENT_DEALLOCATED;
    const std::optional<Py_hash_t> hash = event == PyDict_EVENT_CLONED ? std::nullopt : hash_of(key);
    if (is_freed || is_news(found->second, event, hash)) {
      for (Subscription* it = found->second.first; it != nullptr; it = it->next) {
        touch(*it, event, hash);
        if (is_freed) it->previous = nullptr;
      }
    } else {
      self.note_ignored_write(dict, found->second);
    }
    if (is_freed) self.dicts_.erase(found);
    if (self.listener != nullptr) self.listener(change_of(event), dict, key);
    return 0;
  }

  static DictWatch::Change change_of(PyDict_WatchEvent event) {
    using enum DictWatch::Change;
    if (event == PyDict_EVENT_MODIFIED) return value;
    if (event == PyDict_EVENT_ADDED || event == PyDict_EVENT_DELETED) return key;
    return event == PyDict_EVENT_DEALLOCATED ? freed : all;
  }
#else
  static int add_watcher() { return -1; }
  static void set_watched(PyObject* /*dict*/, bool /*watched*/) {}
#endif

  int id_ = add_watcher();
  std::unordered_map<PyObject*, Watched> dicts_;
  // These may have died. Another dict at such an address only has its lookups repeated for no reason.
  std::unordered_set<PyObject*> too_busy_;
};

DictWatch::DictWatch(std::vector<Interest> interests) : interests_(std::move(interests)) {
  const auto order = [](const Interest& it) {
    return std::tuple(address_of(it.dict), it.in, it.hash, it.origin);
  };
  std::ranges::sort(interests_, {}, order);
  interests_.erase(std::ranges::unique(interests_, {}, order).begin(), interests_.end());
  interests_.shrink_to_fit();
  for (uint32_t i = 0; i < interests_.size(); ++i) {
    if (i == 0 || interests_[i].dict != interests_[i - 1].dict) {
      subscriptions_.push_back({this, nullptr, nullptr, i, i});
    }
    ++subscriptions_.back().end;
  }
  subscriptions_.shrink_to_fit();
  for (Subscription& subscription : subscriptions_) {
    state.watcher->subscribe(interests_[subscription.begin].dict, subscription);
  }
}

DictWatch::~DictWatch() {
  for (const Subscription& subscription : subscriptions_) {
    state.watcher->unsubscribe(interests_[subscription.begin].dict, subscription);
  }
}

void DictWatch::set_listener(Listener listener) { state.watcher->listener = listener; }

bool DictWatch::available() { return state.watcher->available(); }

bool DictWatch::is_too_busy(PyObject* dict) { return state.watcher->is_too_busy(dict); }

size_t DictWatch::watched_dicts() { return state.watcher->size(); }

}  // namespace tripguard
