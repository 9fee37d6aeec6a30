#include "dispatch/entry.h"

#include <algorithm>

#include "base/constants.h"

namespace tripguard {
namespace {

// Null if the plain evaluator and the oracle bear the check out.
const char* disagreement(Check& check, const Tree& tree, PyObject* oracle, bool verdict) {
  const Tree::Outcome plain = tree.evaluate(check.scope(), false);
  if (plain.failures.empty() != verdict) {
    return verdict ? "a witness passed a call that the plain evaluator fails"
                   : "a witness failed a call that the plain evaluator passes";
  }
  if (!verdict) return nullptr;
  const std::vector<Ref> outputs = check.raw_outputs();
  for (size_t i = 0; i < outputs.size(); ++i) {
    PyObject* fetched = plain.values[tree.outputs[i]].get();
    // An object that only the plain walk holds was made by a live step, which may make a new one each time.
    if (outputs[i].get() != fetched && Py_REFCNT(fetched) > 1 &&
        !(is_constant(fetched) && exactly_equal(outputs[i].get(), fetched))) {
      return "a witness gave a graph input that the plain evaluator does not find";
    }
  }
  check.scope().mute(false);
  if (oracle != nullptr && !attempt_truth(PyObject_CallOneArg(oracle, check.scope().locals()))) {
    return "Tripguard passed a call that PyTorch's own guards fail";
  }
  return nullptr;
}

struct Snapshot : std::vector<Rc<Entry>> {};

template <typename T>
void move_to_front(std::vector<T>& items, std::ptrdiff_t index) {
  T moved = std::move(items[index]);
  std::move_backward(items.begin(), items.begin() + index, items.begin() + index + 1);
  items.front() = std::move(moved);
}

}  // namespace

bool Entry::passes(Check& check, Screen& screen) {
  ++counters.entries_tried;
  for (size_t i = 0; suspicion_ > 0 && i < hints_.size(); ++i) {
    if (!screen.rules_out(hints_[i])) continue;
    suspicion_ = kSuspicion;
    if (!switches.verify) return false;
    break;
  }
  const Rc<const Tree> tree = tree_;
  if (!tree) return false;
  if (switches.stress) PyGC_Collect();
  bool verdict = meter && switches.profile ? check.passes(*tree, settlements_, Rc(meter)->gauge)
                                           : check.passes(*tree, settlements_);
  if (switches.verify) verdict = verified(check, *tree, verdict);
  if (!tree_) return false;
  if (!verdict) {
    remember(*tree, check.failure());
  } else if (suspicion_ > 0) {
    --suspicion_;
  }
  return verdict;
}

// Another thread, or a property, may change the model between two evaluations. A wrong witness stays wrong,
// so only a disagreement that lasts is reported.
bool Entry::verified(Check& check, const Tree& tree, bool verdict) {
  constexpr int kAttempts = 8;
  const Ref stock = oracle;
  for (int attempt = 1;; ++attempt) {
    const char* problem = disagreement(check, tree, stock.get(), verdict);
    if (problem == nullptr) return verdict;
    if (attempt == kAttempts) raise(disagreement_type, problem);
    check.forget_pins();
    verdict = check.passes(tree, settlements_);
  }
}

void Entry::remember(const Tree& tree, const Failure& failure) {
  if (failure.of == Failure::Of::relation) return;
  suspicion_ = kSuspicion;
  Hint hint(tree, failure);
  Tell replaced;  // it can run Python as it dies
  if (cache != nullptr) {
    for (const auto& sibling : cache->entries()) {
      for (const Hint& known : sibling->hints_) {
        if (known.route->hops == hint.route->hops) hint.route = known.route;
      }
    }
    const Sign sign = hint.guard ? hint.guard->sign() : Sign{};
    if (const auto index = cache->index_of(*this); index && sign.read != nullptr) {
      replaced = std::exchange(cache->tells_[*index], {hint.route, sign});
    }
  }
  hints_.insert(hints_.begin(), std::move(hint));
  if (hints_.size() > kMostHints) hints_.pop_back();
}

void Entry::retire() {
  const Rc<Entry> self(this);
  if (cache != nullptr) cache->remove(*this);
  // Each of these can run Python as it dies, so all are taken out first.
  const auto dying =
      std::tuple(std::exchange(tree_, {}), std::exchange(hints_, {}), std::exchange(oracle, {}),
                 std::exchange(code, {}), std::exchange(settlements_, {}), std::exchange(meter, {}));
}

Cache::~Cache() {
  for (const auto& entry : entries_) entry->cache = nullptr;
}

void Cache::add(const Rc<Entry>& entry) {
  if (entry->cache != nullptr) raise(PyExc_ValueError, "the entry is in a cache already");
  entry->cache = this;
  entries_.insert(entries_.begin(), entry);
  tells_.insert(tells_.begin(), Tell{});
}

std::optional<std::ptrdiff_t> Cache::index_of(const Entry& entry) const {
  const auto found = std::ranges::find(entries_, &entry, &Rc<Entry>::get);
  return found == entries_.end() ? std::nullopt : std::optional(found - entries_.begin());
}

void Cache::remove(const Entry& entry) {
  const auto index = index_of(entry);
  if (!index) return;
  const Rc<Entry> removed = std::move(entries_[*index]);
  const Tell tell = std::move(tells_[*index]);
  entries_.erase(entries_.begin() + *index);
  tells_.erase(tells_.begin() + *index);
  removed->cache = nullptr;
}

void Cache::promote(const Entry& entry) {
  const auto index = index_of(entry);
  if (!index || *index == 0) return;
  move_to_front(entries_, *index);
  move_to_front(tells_, *index);
}

Rc<Entry> Cache::find(Check& check, const Entry* end) {
  if (end != nullptr) return search(check, end);
  const Stopwatch stopwatch;
  Rc<Entry> found = search(check, nullptr);
  if (found) {
    stopwatch.stop(found->meter, check, true);
  } else if (!entries_.empty()) {
    stopwatch.stop(entries_.front()->meter, check, false);
  }
  return found;
}

Rc<Entry> Cache::search(Check& check, const Entry* end) {
  if (entries_.empty() || entries_.front().get() == end) return {};
  Screen screen(check.scope());
  Rc<Entry> first = entries_.front();
  if (first->passes(check, screen)) return first;
  const auto told = std::ranges::find_if(tells_, [](const Tell& tell) { return tell.sign.read != nullptr; });
  if (told != tells_.end() && !switches.verify) screen.read(*told);
  // Guards can run Python, which can reorder the cache.
  const auto snapshot = Pool<Snapshot>::lease();
  for (size_t i = 0; i < entries_.size() && entries_[i].get() != end; ++i) {
    if (!screen.rules_out(tells_[i]) && entries_[i] != first) snapshot->push_back(entries_[i]);
  }
  for (const Rc<Entry>& entry : *snapshot) {
    if (entry->passes(check, screen)) return entry;
  }
  return {};
}

}  // namespace tripguard
