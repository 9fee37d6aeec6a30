#include "cache/entry.h"

#include <algorithm>

#include "base/constants.h"

namespace tripguard {

struct EntryList : std::vector<Rc<Entry>> {};

namespace {

// Says how the plain evaluator or the oracle disagrees with the verdict. Null if both agree.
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
  check.scope().set_torch_function_off(false);
  if (oracle != nullptr && !attempt_truth(PyObject_CallOneArg(oracle, check.scope().locals()))) {
    return "Tripguard passed a call that PyTorch's own guards fail";
  }
  return nullptr;
}

template <typename T>
void move_to_front(std::vector<T>& items, std::ptrdiff_t index) {
  T moved = std::move(items[index]);
  std::move_backward(items.begin(), items.begin() + index, items.begin() + index + 1);
  items.front() = std::move(moved);
}

}  // namespace

bool Entry::passes(Check& check, Prefilter& prefilter) {
  ++state.counters.entries_tried;
  for (size_t i = 0; passes_left_ > 0 && i < failed_guards_.size(); ++i) {
    if (!prefilter.rules_out(failed_guards_[i])) continue;
    passes_left_ = kPassesUntilForgotten;
    if (!state.switches.verify) return false;
    break;
  }
  const Rc<const Tree> tree = tree_;
  if (!tree) return false;
  if (state.switches.stress) PyGC_Collect();
  bool verdict = meter && state.switches.profile ? check.passes(*tree, plans_, Rc(meter)->sampler)
                                                 : check.passes(*tree, plans_);
  if (state.switches.verify) verdict = verified(check, *tree, verdict);
  if (!tree_) return false;
  if (!verdict) {
    remember(*tree, check.failure());
    return false;
  }
  if (passes_left_ > 0) --passes_left_;
  has_passed = true;
  return true;
}

// Another thread, or a property, may change the model between two evaluations. A wrong witness stays wrong,
// so only a disagreement that lasts is reported.
bool Entry::verified(Check& check, const Tree& tree, bool verdict) {
  constexpr int kAttempts = 8;
  const Ref stock = oracle;
  for (int attempt = 1;; ++attempt) {
    const char* problem = disagreement(check, tree, stock.get(), verdict);
    if (problem == nullptr) return verdict;
    if (attempt == kAttempts) raise(state.verification_error, problem);
    check.forget_scans();
    verdict = check.passes(tree, plans_);
  }
}

void Entry::remember(const Tree& tree, const Failure& failure) {
  if (failure.of == Failure::Of::relation) return;
  passes_left_ = kPassesUntilForgotten;
  FailedGuard failed(tree, failure);
  EntryKey replaced;  // freeing the old key can run Python, so that waits until the end
  if (cache != nullptr) {
    for (const auto& sibling : cache->entries()) {
      for (const FailedGuard& known : sibling->failed_guards_) {
        if (known.route->hops == failed.route->hops) failed.route = known.route;
      }
    }
    const Discriminant discriminant = failed.guard ? failed.guard->discriminant() : Discriminant{};
    if (const auto index = cache->index_of(*this); index && discriminant.read != nullptr) {
      replaced = std::exchange(cache->keys_[*index], {failed.route, discriminant});
    }
  }
  failed_guards_.insert(failed_guards_.begin(), std::move(failed));
  if (failed_guards_.size() > kMostFailedGuards) failed_guards_.pop_back();
}

void Entry::retire() {
  const Rc<Entry> self(this);
  if (cache != nullptr) cache->remove(*this);
  // Each of these can run Python as it dies, so all are taken out first.
  const auto dying =
      std::tuple(std::exchange(tree_, {}), std::exchange(failed_guards_, {}), std::exchange(oracle, {}),
                 std::exchange(plans_, {}), std::exchange(meter, {}));
}

Cache::~Cache() {
  for (const auto& entry : entries_) entry->cache = nullptr;
}

void Cache::add(const Rc<Entry>& entry) {
  if (entry->cache != nullptr) raise(PyExc_ValueError, "the entry is in a cache already");
  entry->cache = this;
  entry->failed_guards_.clear();  // they would rule it out for good, and it would never get a key
  entries_.insert(entries_.begin(), entry);
  keys_.insert(keys_.begin(), EntryKey{});
}

std::optional<std::ptrdiff_t> Cache::index_of(const Entry& entry) const {
  const auto found = std::ranges::find(entries_, &entry, &Rc<Entry>::get);
  return found == entries_.end() ? std::nullopt : std::optional(found - entries_.begin());
}

void Cache::remove(const Entry& entry) {
  const auto index = index_of(entry);
  if (!index) return;
  const Rc<Entry> removed = std::move(entries_[*index]);
  const EntryKey key = std::move(keys_[*index]);
  entries_.erase(entries_.begin() + *index);
  keys_.erase(keys_.begin() + *index);
  removed->cache = nullptr;
}

void Cache::promote(const Entry& entry) {
  const auto index = index_of(entry);
  if (!index || *index == 0) return;
  move_to_front(entries_, *index);
  move_to_front(keys_, *index);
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
  assert(entries_.size() == keys_.size());
  if (entries_.empty() || entries_.front().get() == end) return {};
  Prefilter prefilter(check.scope());
  Rc<Entry> first = entries_.front();
  if (first->passes(check, prefilter)) return first;
  // Entries may differ in two values, such as a layer's index and a size.
  for (size_t reads = 0; reads < Prefilter::kMostReads && !state.switches.verify; ++reads) {
    const auto unread =
        std::ranges::find_if(keys_, [&](const EntryKey& key) { return prefilter.lacks(key); });
    if (unread == keys_.end()) break;
    prefilter.read(*unread);
  }
  // Guards can run Python, which can reorder the cache.
  const auto snapshot = Pool<EntryList>::lease();
  for (size_t i = 0; i < entries_.size() && entries_[i].get() != end; ++i) {
    if (!prefilter.rules_out(keys_[i]) && entries_[i] != first) snapshot->push_back(entries_[i]);
  }
  for (const Rc<Entry>& entry : *snapshot) {
    if (entry->passes(check, prefilter)) return entry;
  }
  return {};
}

}  // namespace tripguard
