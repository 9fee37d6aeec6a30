// Remembers which line last wrote to each key of some dicts, so that a report can name it.
#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <vector>

#include "watch/dict_watch.h"

namespace tripguard {

class Journal : NonMovable {
 public:
  // The strings are those of a code object. They are kept for good, since a watcher may drop no reference.
  struct Write {
    uint64_t serial = 0;  // 0 if there has been none
    PyObject* file = nullptr;
    PyObject* function = nullptr;
    int line = 0;
  };
  // The first rule whose prefix fits a frame's file says whether to pass over that frame for its caller.
  struct Rule {
    Ref prefix;
    bool skip;
  };

  // Does nothing where dicts cannot be watched. It keeps no dict alive.
  void follow(PyObject* dict);
  void clear();

  // With no key, the last write that added or removed any.
  [[nodiscard]] Write last_write(PyObject* dict, PyObject* key) const;
  [[nodiscard]] uint64_t serial() const { return serial_; }

  std::vector<Rule> rules;

 private:
  struct Page {
    std::unique_ptr<DictWatch> watch;
    Write to_keys;
    Write to_all;  // a write that names no key, such as clear()
    std::unordered_map<Py_hash_t, Write> by_key;
  };

  static void on_change(DictWatch::Change change, PyObject* dict, PyObject* key) noexcept;
  Write here();
  [[nodiscard]] bool skips(PyObject* file) const;
  PyObject* keep(PyObject* text);

  uint64_t serial_ = 0;
  std::unordered_map<PyObject*, Page> pages_;
  std::unordered_map<PyObject*, Ref> texts_;
};
inline Journal& journal() { return *state.journal; }

}  // namespace tripguard
