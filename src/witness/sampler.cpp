#include "witness/sampler.h"

#include <algorithm>

namespace tripguard {

struct LastBlame {
  const Node* site = nullptr;
  std::vector<Provenance> blamed;
};

namespace {

// On average, sampling may add this many nanoseconds to a check.
constexpr uint64_t kBudget = 200;
// The first checks are all sampled, so that a short program has figures too.
constexpr uint64_t kEagerAttempts = 12;
// One change can break thousands of facts.
constexpr size_t kMostBlamed = 16;

uint64_t clock_cost() {
  static const uint64_t cost = [] {
    std::array<uint64_t, 65> gaps{};
    for (uint64_t& gap : gaps) {
      const uint64_t first = nanoseconds();
      gap = nanoseconds() - first;
    }
    std::ranges::sort(gaps);
    return gaps[gaps.size() / 2];
  }();
  return cost;
}

}  // namespace

uint64_t Timings::total() const {
  auto sorted = latest_;
  const auto known = std::span(sorted).first(std::min<size_t>(count_, sorted.size()));
  std::ranges::sort(known);
  return known.empty() ? 0 : known[(known.size() - 1) / 2] * count_;
}

uint64_t Sampler::add(const Sample& sample, bool steady) {
  uint64_t work = 0;
  for (const auto& [task, lap] : sample.laps_) {
    const uint64_t net = lap - std::min(lap, clock_cost());
    work += net;
    if (steady) spent[task].add(net);
  }
  if (steady) ++samples;
  const uint64_t overhead = nanoseconds() - sample.began_ - work;
  wait_ = ++attempts_ < kEagerAttempts ? 0 : overhead / kBudget;
  return overhead;
}

void Sampler::blame(const Node& site, std::span<const Provenance> blamed) {
  if (!state.switches.profile) return;
  auto& last = *state.last_blame;
  last.site = &site;
  last.blamed.assign(blamed.begin(), blamed.end());
}

void Sampler::take_blame(const Node& site, Position position) {
  auto& last = *state.last_blame;
  if (std::exchange(last.site, nullptr) != &site) return;
  const auto offset = [](const Provenance& it) { return it.origin / 2; };
  std::ranges::sort(last.blamed, {}, offset);
  last.blamed.erase(std::ranges::unique(last.blamed, {}, offset).begin(), last.blamed.end());
  for (const Provenance& it : std::span(last.blamed).first(std::min(last.blamed.size(), kMostBlamed))) {
    ++invalidations[{position + offset(it), it.cause}];
  }
}

}  // namespace tripguard
