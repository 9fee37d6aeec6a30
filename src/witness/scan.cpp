#include "witness/scan.h"

#include <algorithm>
#include <tuple>
#include <unordered_set>

#include "base/no_python.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace tripguard {
namespace {

// With cold caches the scan waits on memory, so each list is fetched this far ahead. A prefetch cannot
// fault, so it may run on into levels that are not verified yet. Both lists are padded by as much.
constexpr size_t kWordsAhead = 32;
constexpr size_t kBlocksAhead = 8;
constexpr size_t kShortestRun = 16;
constexpr size_t kCacheLine = 64;

void prefetch_block(const void* block) {
  const char* bytes = static_cast<const char*>(block);
  __builtin_prefetch(bytes);
  __builtin_prefetch(bytes + kCacheLine);
  __builtin_prefetch(bytes + sizeof(Pattern::value) - 1);
}

bool blocks_hold_portably(const Pattern& pattern, const void* const* block, const void* const* end) {
  uint64_t difference = 0;
  for (; block != end; ++block) {
    prefetch_block(block[kBlocksAhead]);
    for (size_t i = 0; i < Pattern::kWords; ++i) {
      difference |=
          (read_word(static_cast<const uint64_t*>(*block) + i) & pattern.mask[i]) ^ pattern.value[i];
    }
  }
  return difference == 0;
}

#ifdef __x86_64__
// NOLINTBEGIN(portability-simd-intrinsics): chosen at run time, beside the portable path
[[gnu::target("avx2")]] __m256i load(const void* words, size_t quarter) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(words) + quarter);
}

[[gnu::target("avx2")]] bool blocks_hold_avx2(const Pattern& pattern, const void* const* block,
                                              const void* const* end) {
  __m256i difference = _mm256_setzero_si256();
  for (; block != end; ++block) {
    prefetch_block(block[kBlocksAhead]);
    for (size_t quarter = 0; quarter < 4; ++quarter) {
      const __m256i masked = _mm256_and_si256(load(*block, quarter), load(pattern.mask.data(), quarter));
      difference = _mm256_or_si256(difference, _mm256_xor_si256(masked, load(pattern.value.data(), quarter)));
    }
  }
  return _mm256_testz_si256(difference, difference) != 0;
}
// NOLINTEND(portability-simd-intrinsics)

bool uses_avx2() { return __builtin_cpu_supports("avx2") && !state.switches.portable; }
#endif

bool blocks_hold(const Pattern& pattern, const void* const* block, const void* const* end) {
#ifdef __x86_64__
  if (uses_avx2()) return blocks_hold_avx2(pattern, block, end);
#endif
  return blocks_hold_portably(pattern, block, end);
}

// No branch depends on a load, so the processor keeps many misses in flight.
bool words_hold(const Scan::Word* word, const Scan::Word* end) {
  uint64_t difference = 0;
  for (; word != end; ++word) {
    __builtin_prefetch(word[kWordsAhead].address);
    difference |= read_word(word->address) ^ word->value;
  }
  return difference == 0;
}

bool probe_holds(const Probe& probe) { return probe.read(probe.owner, probe.key) == probe.value; }

// Odd, so that it is no word's address.
uint64_t key_of(const Probe& probe) {
  return mix(mix(address_of(probe.owner), address_of(probe.key)), reinterpret_cast<uintptr_t>(probe.read)) |
         1U;
}
uint64_t key_of_block(const void* block) { return address_of(block) | 1U; }

// Keeps one of each fact, at the lowest level at which it was found readable, and sorts them by level.
template <typename Fact, typename Identity, typename Level>
void merge(std::vector<Fact>& facts, Identity identity, Level level) {
  std::ranges::sort(facts, {}, [&](const Fact& fact) { return std::pair(identity(fact), level(fact)); });
  facts.erase(std::ranges::unique(facts, {}, identity).begin(), facts.end());
  std::ranges::stable_sort(facts, {}, level);
}

template <typename Fact, typename Level>
std::span<const Fact> at_level(const std::vector<Fact>& facts, uint32_t wanted, Level level) {
  const auto range = std::ranges::equal_range(facts, wanted, {}, level);
  return {range.begin(), range.end()};
}

}  // namespace

Scan::Scan(const Facts& facts) {
  std::vector<WordFact> words = facts.words;
  std::vector<ProbeFact> probes = facts.probes;
  std::vector<const BlockFact*> blocks;
  std::vector<uint32_t> levels;
  const auto note = [&](const auto& fact, uint64_t key) {
    reliances_.push_back({key, fact.provenance});
    if (fact.level >= levels.size()) levels.resize(fact.level + 1);
    ++levels[fact.level];
  };
  for (const WordFact& fact : words) note(fact, address_of(fact.address));
  for (const ProbeFact& fact : probes) note(fact, key_of(fact.probe));
  for (const BlockFact& fact : facts.blocks) {
    note(fact, key_of_block(fact.address));
    blocks.push_back(&fact);
  }

  const auto level = [](const auto& fact) { return fact.level; };
  const auto block_level = [](const BlockFact* fact) { return fact->level; };
  merge(words, [](const WordFact& fact) { return address_of(fact.address); }, level);
  merge(
      probes,
      [](const ProbeFact& fact) {
        return std::tuple(address_of(fact.probe.owner), address_of(fact.probe.key),
                          reinterpret_cast<uintptr_t>(fact.probe.read));
      },
      level);
  merge(
      blocks, [](const BlockFact* fact) { return std::pair(fact->pattern, address_of(fact->address)); },
      block_level);
  for (uint32_t i = 0; i < levels.size(); ++i) {
    if (levels[i] == 0) continue;
    add_words(at_level(words, i, level));
    add_blocks(at_level(blocks, i, block_level));
    for (const ProbeFact& fact : at_level(probes, i, level)) probes_.push_back(fact.probe);
    levels_.push_back({static_cast<uint32_t>(words_.size()), static_cast<uint32_t>(runs_.size()),
                       static_cast<uint32_t>(groups_.size()), static_cast<uint32_t>(probes_.size())});
  }
  words_.insert(words_.end(), kWordsAhead, Word{this, 0});
  blocks_.insert(blocks_.end(), kBlocksAhead, this);

  const auto reliance = [](const Reliance& it) { return std::pair(it.key, it.provenance.origin); };
  merge(reliances_, reliance, [](const Reliance& /*it*/) { return 0; });
  words_.shrink_to_fit();
  reliances_.shrink_to_fit();
}

void Scan::add_words(std::span<const WordFact> facts) {
  for (size_t begin = 0, end = 0; begin < facts.size(); begin = end) {
    const auto* first = static_cast<const uint64_t*>(facts[begin].address);
    while (end < facts.size() && facts[end].address == first + (end - begin)) ++end;
    const bool is_run = end - begin >= kShortestRun;
    if (is_run) {
      runs_.push_back({first, static_cast<uint32_t>(run_values_.size()), static_cast<uint32_t>(end - begin)});
    }
    for (const WordFact& fact : facts.subspan(begin, end - begin)) {
      if (is_run) {
        run_values_.push_back(fact.value);
      } else {
        words_.push_back({fact.address, fact.value});
      }
    }
  }
}

void Scan::add_blocks(std::span<const BlockFact* const> facts) {
  for (size_t i = 0; i < facts.size(); ++i) {
    if (i == 0 || facts[i]->pattern != facts[i - 1]->pattern) groups_.push_back({facts[i]->pattern, 0});
    blocks_.push_back(facts[i]->address);
    groups_.back().end = static_cast<uint32_t>(blocks_.size());
  }
}

bool Scan::level_holds(const Level& from, const Level& to) const {
  if (!words_hold(words_.data() + from.words, words_.data() + to.words)) return false;
  for (uint32_t i = from.runs; i < to.runs; ++i) {
    const Run& run = runs_[i];
    if (std::memcmp(run.address, &run_values_[run.begin], run.count * sizeof(uint64_t)) != 0) return false;
  }
  for (uint32_t i = from.groups; i < to.groups; ++i) {
    const uint32_t begin = i == 0 ? 0 : groups_[i - 1].end;
    if (!blocks_hold(groups_[i].pattern, blocks_.data() + begin, blocks_.data() + groups_[i].end))
      return false;
  }
  return std::all_of(probes_.data() + from.probes, probes_.data() + to.probes, probe_holds);
}

bool Scan::holds() const {
  const NoPython claim("the scan of a witness");
  Level from{};
  for (const Level& to : levels_) {
    if (!level_holds(from, to)) return false;
    from = to;
  }
  return true;
}

std::vector<Provenance> Scan::mismatches() const {
  const NoPython claim("the scan of a witness");
  Level from{};
  auto to = levels_.begin();
  for (; to != levels_.end() && level_holds(from, *to); ++to) from = *to;
  if (to == levels_.end()) return {};

  std::unordered_set<uint64_t> keys;
  const auto compare = [&](const void* address, uint64_t value) {
    if (read_word(address) != value) keys.insert(address_of(address));
  };
  for (uint32_t i = from.words; i < to->words; ++i) compare(words_[i].address, words_[i].value);
  for (uint32_t i = from.runs; i < to->runs; ++i) {
    for (uint32_t word = 0; word < runs_[i].count; ++word) {
      compare(static_cast<const uint64_t*>(runs_[i].address) + word, run_values_[runs_[i].begin + word]);
    }
  }
  for (uint32_t i = from.groups; i < to->groups; ++i) {
    for (uint32_t block = i == 0 ? 0 : groups_[i - 1].end; block < groups_[i].end; ++block) {
      const void* const* place = &blocks_[block];
      if (!blocks_hold(groups_[i].pattern, place, place + 1)) keys.insert(key_of_block(*place));
    }
  }
  for (uint32_t i = from.probes; i < to->probes; ++i) {
    if (!probe_holds(probes_[i])) keys.insert(key_of(probes_[i]));
  }

  std::vector<Provenance> blamed;
  for (const Reliance& reliance : reliances_) {
    if (keys.contains(reliance.key)) blamed.push_back(reliance.provenance);
  }
  return blamed;
}

}  // namespace tripguard
