// The polled facts of a witness, laid out to be rechecked fast.
#pragma once

#include <span>
#include <vector>

#include "watch/facts.h"

namespace tripguard {

class Scan {
 public:
  explicit Scan(const Facts& facts);

  // Goes level by level, and stops after the first with a mismatch: what lies deeper may be freed.
  // Runs no Python.
  [[nodiscard]] bool holds() const;

  // Who relied on the facts that fail at that level.
  [[nodiscard]] std::vector<Provenance> mismatches() const;

  struct Word {
    const void* address;
    uint64_t value;
  };
  struct Blocks {  // all with one pattern
    Pattern pattern;
    uint32_t end;
  };

 private:
  struct Run {  // adjacent words, such as a list's items
    const void* address;
    uint32_t begin;
    uint32_t count;
  };
  struct Level {  // where each list ends
    uint32_t words;
    uint32_t runs;
    uint32_t groups;
    uint32_t probes;
  };
  struct Reliance {
    uint64_t key;
    Provenance provenance;
  };

  void add_words(std::span<const WordFact> facts);
  void add_blocks(std::span<const BlockFact* const> facts);
  [[nodiscard]] bool level_holds(const Level& from, const Level& to) const;

  std::vector<Level> levels_;
  std::vector<Word> words_;
  std::vector<Run> runs_;
  std::vector<uint64_t> run_values_;
  std::vector<Blocks> groups_;
  std::vector<const void*> blocks_;
  std::vector<Probe> probes_;
  std::vector<Reliance> reliances_;  // read only after a mismatch
};

}  // namespace tripguard
