#include "watch/journal.h"

#include "base/cpython.h"

namespace tripguard {
namespace {

// A dict that is used as a cache, or a program that generates code, must not make the journal grow for ever.
constexpr size_t kMostKeys = 1024;
constexpr size_t kMostTexts = 16384;
constexpr int kMostFrames = 64;

// Hashing a key of any other type could run Python.
bool is_plain(PyObject* key) {
  return PyUnicode_CheckExact(key) || PyLong_CheckExact(key) || PyBytes_CheckExact(key);
}

}  // namespace

void Journal::follow(PyObject* dict) {
  if (!DictWatch::available() || pages_.contains(dict)) return;
  DictWatch::set_listener(on_change);
  pages_[dict].watch =
      std::make_unique<DictWatch>(std::vector<Interest>{{dict, 0, 0, Interest::In::everything, Cause::dict}});
}

void Journal::clear() {
  DictWatch::set_listener(nullptr);
  pages_.clear();
  texts_.clear();
}

Journal::Write Journal::last_write(PyObject* dict, PyObject* key) const {
  const auto found = pages_.find(dict);
  if (found == pages_.end()) return {};
  const Page& page = found->second;
  if (key == nullptr) return page.to_keys;
  const auto keyed = is_plain(key) ? page.by_key.find(PyObject_Hash(key)) : page.by_key.end();
  const bool is_later = keyed != page.by_key.end() && keyed->second.serial > page.to_all.serial;
  return is_later ? keyed->second : page.to_all;
}

void Journal::on_change(DictWatch::Change change, PyObject* dict, PyObject* key) noexcept {
  Journal& self = journal();
  if (change == DictWatch::Change::freed) self.pages_.erase(dict);
  const auto found = self.pages_.find(dict);
  if (found == self.pages_.end()) return;
  Page& page = found->second;
  const Write write = self.here();
  if (change != DictWatch::Change::value) page.to_keys = write;
  if (change == DictWatch::Change::all) {
    page.to_all = write;
  } else if (is_plain(key)) {
    if (page.by_key.size() >= kMostKeys) page.by_key.clear();
    page.by_key[PyObject_Hash(key)] = write;
  }
}

// A running frame owns its frame object and its code, so no reference that is dropped here is the last.
Journal::Write Journal::here() {
  const cpython::CollectorPause pause;
  Write write{++serial_};
  Ref frame = Ref::borrow(as_object(PyEval_GetFrame()));
  for (int depth = 0; frame && depth < kMostFrames; ++depth) {
    auto* running = reinterpret_cast<PyFrameObject*>(frame.get());
    const Ref owned = Ref::steal(as_object(PyFrame_GetCode(running)));
    const auto* code = reinterpret_cast<PyCodeObject*>(owned.get());
    if (!skips(code->co_filename)) {
      if (texts_.size() >= kMostTexts) break;
      return {write.serial, keep(code->co_filename), keep(code->co_name), PyFrame_GetLineNumber(running)};
    }
    frame = Ref::steal(as_object(PyFrame_GetBack(running)));
  }
  return write;
}

bool Journal::skips(PyObject* file) const {
  for (const Rule& rule : rules) {
    if (PyUnicode_Tailmatch(file, rule.prefix.get(), 0, PY_SSIZE_T_MAX, -1) == 1) return rule.skip;
  }
  return false;
}

PyObject* Journal::keep(PyObject* text) { return texts_.try_emplace(text, Ref::borrow(text)).first->first; }

}  // namespace tripguard
