// The facts that a witness is made of.
//
// Each has a level. The memory of a fact may be read once the dict watch is clean and all facts of
// lower levels have been found true: those are the edges that keep its object alive.
// Each also has an origin, which names the step or guard that relied on it.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <vector>

#include "base/ref.h"
#include "base/state.h"
#include "watch/dict_watch.h"

namespace tripguard {

inline uint64_t read_word(const void* address) {
  uint64_t word = 0;
  std::memcpy(&word, address, sizeof word);
  return word;
}

struct Provenance {
  uint32_t origin;
  Cause cause;
  bool tag;  // a version tag: it also changes when nothing that matters did
};

// A machine word keeps its value.
struct WordFact {
  const void* address;
  uint64_t value;
  uint32_t level;
  Provenance provenance;
};

// Some of sixteen adjacent words keep their values.
struct Pattern {
  static constexpr size_t kWords = 16;
  alignas(32) std::array<uint64_t, kWords> mask{};
  std::array<uint64_t, kWords> value{};
  auto operator<=>(const Pattern&) const = default;
};

struct BlockFact {
  const void* address;
  Pattern pattern;
  uint32_t level;
  Provenance provenance;
};

// A lookup that runs no Python keeps giving this object, or null.
struct Probe {
  PyObject* (*read)(PyObject* owner, PyObject* key);
  PyObject* owner;
  PyObject* key;
  PyObject* value;
  bool operator==(const Probe&) const = default;
};

struct ProbeFact {
  Probe probe;
  uint32_t level;
  Provenance provenance;
};

// Under the calling thread's dispatch state, a tensor with these keys is seen with those.
struct KeysFact {
  uint64_t own;
  uint64_t effective;
  bool operator==(const KeysFact&) const = default;
};

struct Facts {
  std::vector<WordFact> words;
  std::vector<BlockFact> blocks;
  std::vector<ProbeFact> probes;
  std::vector<Interest> interests;
  std::vector<KeysFact> keys;
  std::vector<Ref> owned;  // constants and weak references only
};

}  // namespace tripguard
