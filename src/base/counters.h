// What the engine counts, and the switches that tests and reports use.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace tripguard {

// The kinds of thing that a witness depends on, and so the causes of its invalidation.
enum class Cause : uint8_t { dict, type, object, tensor };
inline constexpr std::array kCauseNames = {"dict", "type", "object", "tensor"};

// Why a call went through PyTorch's own wrapper or lookup.
enum class Aside : uint8_t { stance, tracing, profiler, nested, hooks, lookup };
inline constexpr std::array kAsideNames = {"stance", "tracing", "profiler", "nested", "hooks", "lookup"};

enum class Population : uint8_t { kinds, nodes, trees, witnesses, entries };
inline constexpr std::array kPopulationNames = {"kinds", "nodes", "trees", "witnesses", "entries"};

struct Counters {
  uint64_t checks = 0;
  uint64_t fast_checks = 0;
  uint64_t armings = 0;
  uint64_t scans = 0;
  uint64_t entries_tried = 0;
  uint64_t direct_calls = 0;
  uint64_t fed_graphs = 0;
  std::array<uint64_t, kCauseNames.size()> invalidations{};
  std::array<uint64_t, kAsideNames.size()> asides{};
  std::array<int64_t, kPopulationNames.size()> alive{};
};
inline Counters counters;

struct Switches {
  bool verify = false;    // compare each verdict with the plain evaluator and the entry's oracle
  bool stress = false;    // collect garbage and re-arm on every check
  bool portable = false;  // use no vector code
  bool profile = false;   // time the lookups of entries that have a meter
  unsigned blind = 0;     // one bit for each Cause that witnesses ignore, to prove that tests notice
};
inline Switches switches;

inline void count(Aside reason) { ++counters.asides[static_cast<size_t>(reason)]; }

// A member that counts the live instances of its class.
template <Population kind>
struct Census {
  Census() { ++counters.alive[static_cast<size_t>(kind)]; }
  Census(const Census&) = delete;
  Census& operator=(const Census&) = delete;
  ~Census() { --counters.alive[static_cast<size_t>(kind)]; }
};

}  // namespace tripguard
