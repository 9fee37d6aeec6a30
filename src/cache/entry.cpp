#include "cache/entry.h"

#include <algorithm>
#include <functional>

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
    for (const Cache::Slot& sibling : cache->slots_) {
      for (const FailedGuard& known : sibling.entry->failed_guards_) {
        if (known.route->hops == failed.route->hops) failed.route = known.route;
      }
    }
    const Discriminant discriminant = failed.guard ? failed.guard->discriminant() : Discriminant{};
    if (discriminant.read != nullptr) {
      replaced = std::exchange(cache->slot_of(*this)->key, {failed.route, discriminant});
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
  for (const Slot& slot : slots_) slot.entry->cache = nullptr;
}

void Cache::add(const Rc<Entry>& entry) {
  if (entry->cache != nullptr) raise(PyExc_ValueError, "the entry is in a cache already");
  slots_.insert(slots_.begin(), {{}, entry});
  entry->cache = this;
  promote(*entry);
  entry->failed_guards_.clear();  // they would rule it out for good, and it would never get a key
}

std::vector<Cache::Slot>::iterator Cache::slot_of(const Entry& entry) {
  assert(entry.cache == this);
  return std::ranges::find(slots_, &entry, [](const Slot& slot) { return slot.entry.get(); });
}

void Cache::remove(const Entry& entry) {
  if (entry.cache != this) return;
  const auto slot = slot_of(entry);
  const Slot removed = std::move(*slot);  // freeing it can run Python, so that waits until the end
  slots_.erase(slot);
  removed.entry->cache = nullptr;
  const auto latest = std::ranges::max_element(slots_, {}, [](const Slot& it) { return it.entry->used_at_; });
  latest_ = latest == slots_.end() ? nullptr : latest->entry.get();
}

void Cache::promote(Entry& entry) {
  if (entry.cache != this) return;
  entry.used_at_ = ++clock_;
  latest_ = &entry;
}

void Cache::sort_by_use(std::vector<Rc<Entry>>& entries) {
  std::ranges::sort(entries, std::greater(), [](const Rc<Entry>& it) { return it->used_at_; });
}

std::vector<Rc<Entry>> Cache::entries() const {
  std::vector<Rc<Entry>> all;
  all.reserve(slots_.size());
  for (const Slot& slot : slots_) all.push_back(slot.entry);
  sort_by_use(all);
  return all;
}

Rc<Entry> Cache::find(Check& check, const Entry* end) {
  if (end != nullptr) return search(check, end);
  const Stopwatch stopwatch;
  Rc<Entry> found = search(check, nullptr);
  if (found) {
    stopwatch.stop(found->meter, check, true);
  } else if (latest_ != nullptr) {
    stopwatch.stop(latest_->meter, check, false);
  }
  return found;
}

// Lists the entries that their keys do not rule out.
void Cache::gather(Prefilter& prefilter, std::vector<Rc<Entry>>& candidates) const {
  const Slot* slot = slots_.data();
  const Slot* end = slot + slots_.size();
  while ((slot = std::find_if(slot, end, [&](const Slot& it) { return !prefilter.rules_out(it.key); })) !=
         end) {
    if (state.switches.verify || !prefilter.can_read(slot->key)) {
      candidates.push_back((slot++)->entry);
      continue;
    }
    // Reading can run Python, which can change the cache, so start again.
    candidates.clear();
    prefilter.read(slot->key);
    slot = slots_.data();
    end = slot + slots_.size();
  }
}

Rc<Entry> Cache::search(Check& check, const Entry* end) {
  if (latest_ == nullptr || latest_ == end) return {};
  Prefilter prefilter(check.scope());
  Rc<Entry> first(latest_);
  if (first->passes(check, prefilter)) return first;
  const auto candidates = Pool<EntryList>::lease();
  gather(prefilter, *candidates);
  const uint64_t earliest = end != nullptr && end->cache == this ? end->used_at_ : 0;
  std::erase_if(*candidates, [&](const Rc<Entry>& it) { return it == first || it->used_at_ <= earliest; });
  sort_by_use(*candidates);
  for (const Rc<Entry>& entry : *candidates) {
    if (entry->passes(check, prefilter)) return entry;
  }
  return {};
}

}  // namespace tripguard
