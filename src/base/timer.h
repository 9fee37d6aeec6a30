// Measures the time for which some object lives.
#pragma once

#include <chrono>
#include <cstdint>

#include "base/shared.h"

namespace tripguard {

// It runs while it has a lap. Laps that overlap count once.
struct Timer final : RefCounted {
  using Clock = std::chrono::steady_clock;

  uint64_t laps = 0;  // that have begun
  uint64_t running = 0;
  Clock::duration elapsed{};
  Clock::time_point began;
};

// Ending a lap runs no Python, so it is safe while Dynamo is listening for frames.
class Lap {
 public:
  explicit Lap(Rc<Timer> timer) : timer_(std::move(timer)) {
    ++timer_->laps;
    if (timer_->running++ == 0) timer_->began = Timer::Clock::now();
  }
  Lap(const Lap&) = delete;
  Lap(Lap&&) = delete;
  Lap& operator=(const Lap&) = delete;
  Lap& operator=(Lap&&) = delete;
  ~Lap() {
    if (--timer_->running == 0) timer_->elapsed += Timer::Clock::now() - timer_->began;
  }

 private:
  Rc<Timer> timer_;
};

}  // namespace tripguard
