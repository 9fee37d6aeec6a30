#include "watch/dict_watch.h"

#include <algorithm>
#include <span>
#include <tuple>
#include <unordered_map>

#include "base/no_python.h"

namespace tripguard {

class Watcher {
 public:
  using Subscription = DictWatch::Subscription;

  DictWatch::Listener listener = nullptr;

  [[nodiscard]] bool available() const { return id_ >= 0; }
  [[nodiscard]] size_t size() const { return lists_.size(); }

  void subscribe(PyObject* dict, Subscription& subscription) {
    Subscription*& head = lists_[dict];
    if (head == nullptr) set_watched(dict, true);
    subscription.next = head;
    subscription.previous = &head;
    if (head != nullptr) head->previous = &subscription.next;
    head = &subscription;
  }

  void unsubscribe(PyObject* dict, const Subscription& subscription) {
    if (subscription.previous == nullptr) return;
    *subscription.previous = subscription.next;
    if (subscription.next != nullptr) {
      subscription.next->previous = subscription.previous;
    } else if (const auto list = lists_.find(dict); list->second == nullptr) {
      // Watching is one bit on the dict, so only the last subscriber may clear it.
      lists_.erase(list);
      set_watched(dict, false);
    }
  }

 private:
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

  static void touch(const Subscription& subscription, PyDict_WatchEvent event, PyObject* key) {
    const auto interests = std::span(subscription.watch->interests_)
                               .subspan(subscription.begin, subscription.end - subscription.begin);
    const auto mark = [&](Interest& interest) { interest.touched = subscription.watch->dirty_ = true; };
    // Hashing a key of any other type could run Python, so such a key may be any key.
    const bool known_key = key != nullptr && (PyUnicode_CheckExact(key) || PyLong_CheckExact(key));
    auto it = interests.begin();
    for (; it != interests.end() && (it->in != Interest::In::key || !known_key); ++it) {
      if (it->in != Interest::In::keys || event != PyDict_EVENT_MODIFIED) mark(*it);
    }
    if (it == interests.end()) return;
    std::ranges::for_each(
        std::ranges::equal_range(it, interests.end(), PyObject_Hash(key), {}, &Interest::hash), mark);
  }

  // Sets flags only: it never runs Python, drops a reference or raises.
  static int on_event(PyDict_WatchEvent event, PyObject* dict, PyObject* key, PyObject* /*value*/) noexcept {
    const NoPython claim("a dict watcher");
    auto& lists = state.watcher->lists_;
    const auto list = lists.find(dict);
    if (list == lists.end()) return 0;
    for (Subscription* subscription = list->second; subscription != nullptr;
         subscription = subscription->next) {
      touch(*subscription, event, key);
      if (event == PyDict_EVENT_DEALLOCATED) subscription->previous = nullptr;
    }
    if (event == PyDict_EVENT_DEALLOCATED) lists.erase(list);
    if (state.watcher->listener != nullptr) state.watcher->listener(change_of(event), dict, key);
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
  std::unordered_map<PyObject*, Subscription*> lists_;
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

size_t DictWatch::watched_dicts() { return state.watcher->size(); }

}  // namespace tripguard
