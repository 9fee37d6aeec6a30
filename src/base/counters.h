// What the engine counts.
#pragma once

#include <array>
#include <cstdint>

namespace tripguard {

// The kinds of thing that a witness depends on, and so the causes of its invalidation.
enum class Cause : uint8_t { dict, type, object, tensor };
inline constexpr std::array kCauseNames = {"dict", "type", "object", "tensor"};

// Why a call went through PyTorch's own wrappers or lookup.
enum class StepAside : uint8_t { stance, tracing, profiler, nested, hooks, lookup, wrappers };
inline constexpr std::array kAsideNames = {"stance", "tracing", "profiler", "nested",
                                           "hooks",  "lookup",  "wrappers"};

// The classes whose live instances are counted, so that tests can find leaks.
enum class Counted : uint8_t { kinds, nodes, trees, witnesses, entries };
inline constexpr std::array kCountedNames = {"kinds", "nodes", "trees", "witnesses", "entries"};

struct Counters {
  uint64_t checks = 0;
  uint64_t fast_checks = 0;
  uint64_t armings = 0;
  uint64_t scans = 0;
  uint64_t entries_tried = 0;
  uint64_t direct_calls = 0;
  uint64_t fed_graphs = 0;
  uint64_t direct_resumes = 0;
  uint64_t planned_graphs = 0;
  uint64_t planned_backwards = 0;
  uint64_t planned_replays = 0;
  std::array<uint64_t, kCauseNames.size()> invalidations{};
  std::array<uint64_t, kAsideNames.size()> asides{};
  std::array<int64_t, kCountedNames.size()> alive{};
};

}  // namespace tripguard
