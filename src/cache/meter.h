// What a report learns from the calls of one entry. An entry has no meter until a report gives it one.
#pragma once

#include "witness/check.h"

namespace tripguard {

struct Meter final : RefCounted {
  uint64_t calls = 0;
  uint64_t fast_calls = 0;
  uint64_t nanoseconds = 0;       // in all lookups, those that missed included
  uint64_t fast_nanoseconds = 0;  // in those of the fast calls
  Sampler sampler;
  Ref listener;  // called with the locals of each call that the entry serves; may be null

  void clear() {
    calls = fast_calls = nanoseconds = fast_nanoseconds = 0;
    sampler.samples = 0;
    sampler.spent.clear();
    sampler.invalidations.clear();
  }
};

// Times one lookup.
class Stopwatch {
 public:
  // `served` says that the meter's entry takes the call. The meter may be null. May run Python.
  void stop(const Rc<Meter>& meter, Check& check, bool served) const {
    if (meter) [[unlikely]] {
      charge(meter, check, served);
    }
  }

 private:
  void charge(Rc<Meter> meter, Check& check, bool served) const;

  uint64_t began_ = state.switches.profile ? nanoseconds() : 0;
};

}  // namespace tripguard
