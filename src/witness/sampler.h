// Where the checks of one tree spend their time, and what ends their witnesses. Only a profile has one.
#pragma once

#include <chrono>
#include <map>
#include <span>
#include <vector>

#include "guard/node.h"
#include "watch/facts.h"

namespace tripguard {

inline uint64_t nanoseconds() {
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(now).count();
}

// The parts of a check.
enum class Work : uint8_t { step, guard, witness, relations };
inline constexpr std::array kWorkNames = {"step", "guard", "witness", "relations"};

struct Task {
  Work work;
  Position position;
  uint32_t index;  // among the node's guards
  auto operator<=>(const Task&) const = default;
};

// A check tells its clock of each task that it has finished. This one compiles to nothing.
struct NoClock {
  void lap(Task /*task*/) {}
};

// The clock of one timed check.
class Sample {
 public:
  void lap(Task task) {
    const uint64_t spent = nanoseconds() - last_;
    laps_.emplace_back(task, spent);
    last_ = nanoseconds();
  }

 private:
  friend class Sampler;
  std::vector<std::pair<Task, uint64_t>> laps_;
  uint64_t began_ = nanoseconds();
  uint64_t last_ = began_;
};

// The latest timings of one task. The median discards a sample in which the thread was descheduled.
class Timings {
 public:
  void add(uint64_t lap) { latest_.at(count_++ % latest_.size()) = lap; }
  // An estimate of the sum of all timings.
  [[nodiscard]] uint64_t total() const;

 private:
  std::array<uint64_t, 9> latest_{};
  uint64_t count_ = 0;
};

class Sampler {
 public:
  // Whether to time this check. The dearer a sample is, the more seldom one is taken.
  bool is_due() {
    if (wait_ > 0) --wait_;
    return wait_ == 0;
  }
  // Only a `steady` check says what the live guards cost. Returns the time that went into measuring.
  uint64_t add(const Sample& sample, bool steady);

  // A site knows what broke its witness, but not its own position, since subtrees are shared. So it leaves
  // the blame here, and the check that visited it picks that up.
  static void blame(const Node& site, std::span<const Provenance> blamed);
  void take_blame(const Node& site, Position position);

  uint64_t samples = 0;
  std::map<Task, Timings> spent;
  std::map<std::pair<Position, Cause>, uint64_t> invalidations;

 private:
  uint64_t wait_ = 0;
  uint64_t attempts_ = 0;
};

}  // namespace tripguard
