#include "witness/site.h"

#include <algorithm>

#include "tensor/tensor.h"
#include "witness/sampler.h"

namespace tripguard {
namespace {

// Arming costs about this many live walks of the subtree.
constexpr uint64_t kArmingCost = 20;
constexpr int64_t kMostDebt = 3 * kArmingCost;
constexpr uint32_t kMostPatience = 256;
constexpr uint32_t kMostWasted = 8;
// After this many new objects in a row, walking live is the site's steady state.
constexpr uint64_t kAlwaysNew = 64;
// Visits until a closed site opens, or until volatilities are forgotten. Each time it is four times as long.
constexpr uint64_t kRetryAfter = 8192;
constexpr uint32_t kMostRestarts = 12;

// What evaluating this origin live would cost on each check.
uint64_t live_cost(const Node& root, uint32_t origin) {
  const Node* node = &root;
  for (Position offset = origin / 2; offset != 0;) {
    const Node::Edge& edge = node->edge_towards(offset);
    offset -= edge.offset;
    node = edge.node.get();
  }
  return origin == step_origin(origin / 2) ? node->weight : node->guards.size();
}

}  // namespace

bool Site::is_temporary_container(const Node& node, PyObject* value) {
  constexpr size_t kFewParts = 8;
  if (node.edges.size() > kFewParts) return false;
  return PyTuple_CheckExact(value) || PyDict_CheckExact(value) || PyList_CheckExact(value) ||
         PyMethod_Check(value) || is_tensor(value);
}

Site::Visit Site::visit(const Node& node, PyObject* value, Scope& scope, uint64_t check) {
  if (!node.memory) node.memory = std::make_unique<Site>();
  Site& site = static_cast<Site&>(*node.memory);
  if (state.switches.stress) return site.arm(node, value, scope);
  if (++site.visits_ < site.closed_until_) return {};
  if (site.visits_ >= site.retry_at_) site.start_afresh();

  Slot* slot = site.slots_.find(address_of(value));
  if (slot == nullptr) return site.note_new_object(value);
  site.new_objects_in_a_row_ = 0;
  if (Witness* witness = slot->witness.get()) {
    if (!witness->fits(scope) && !witness->dirty()) return site.arm(node, value, scope);
    if (witness->verified_by == check || witness->holds()) {
      ++witness->hits;
      --site.debt_;
      return {slot->witness};
    }
  } else if (++slot->returns < site.patience_) {
    return {};  // a patient site has chosen to walk live, as a closed one has
  }
  return site.arm(node, value, scope);
}

Site::Slot& Site::slot_for(PyObject* value) {
  return slots_.at(address_of(value), [&](const Slot& slot, bool idle) {
    // A witness that broke after few hits is kept: if its object comes back, it shows which facts to give up
    // on.
    const bool spent = slot.witness && slot.witness->dirty() && slot.witness->hits > kArmingCost;
    if (!idle && !spent) return false;
    note_end(slot);
    return true;
  });
}

// The layers of a model all arrive before any is armed, and then they stay. If new objects keep arriving
// after others were armed, and the hits do not make up for that, then each is used only a few times.
void Site::adjust_patience() {
  constexpr uint32_t kFactor = 4;
  if (!std::exchange(has_armed_since_new_object_, false) || std::abs(debt_) < kMostDebt) return;
  patience_ = debt_ > 0 ? std::min(patience_ * kFactor, kMostPatience) : std::max(patience_ / kFactor, 1U);
  debt_ = 0;
}

Site::Visit Site::note_new_object(PyObject* value) {
  adjust_patience();
  slot_for(value);
  if (++new_objects_in_a_row_ >= RecentMap<Slot>::kCapacity) wasted_ = kMostWasted;
  // For the site's first object, no witness is armed further down, since this one will probably cover it all.
  // Later objects may differ here and still share their parts.
  const Visit visit{{}, new_objects_in_a_row_ <= kAlwaysNew && patience_ == 1, ++new_objects_ > 1};
  if (wasted_ >= kMostWasted) start_afresh();
  return visit;
}

Site::Visit Site::arm(const Node& node, PyObject* value, Scope& scope) {
  if (Slot* slot = slots_.find(address_of(value));
      slot != nullptr && slot->witness && !slot->witness->holds()) {
    learn_from(node, std::exchange(*slot, {}));
  }
  if (wasted_ >= kMostWasted) {
    start_afresh();
    return {{}, true};
  }
  debt_ += kArmingCost;
  has_armed_since_new_object_ = true;
  // Recording can run Python, and so visit this site, before it reads anything for the last time.
  Rc<Witness> witness = Witness::record(node, value, scope, Volatilities(volatilities_));
  if (witness) slot_for(value) = {witness, generation_};
  return {std::move(witness), true, false};
}

void Site::learn_from(const Node& node, const Slot& broken) {
  std::vector<Provenance> blamed = broken.witness->blame();
  if (!blamed.empty()) ++state.counters.invalidations[static_cast<size_t>(blamed.front().cause)];
  Sampler::blame(node, blamed);
  note_end(broken);
  if (broken.generation != generation_) return;

  std::ranges::sort(blamed, {}, [](const Provenance& it) { return std::pair(it.origin, it.tag); });
  blamed.erase(std::ranges::unique(blamed, {}, &Provenance::origin).begin(), blamed.end());
  uint64_t cost = 0;
  for (const Provenance& it : blamed) cost += it.tag ? 1 : live_cost(node, it.origin);
  // Re-arming this seldom is cheaper than giving up on those facts.
  if (std::min<uint64_t>(cost, node.weight) * broken.witness->hits >= kArmingCost * node.weight) return;

  for (const Provenance& it : blamed) {
    if (++times_blamed_[it.origin] < 2) continue;
    times_blamed_.erase(it.origin);
    Volatility& volatility = volatilities_[it.origin];
    volatility = it.tag && volatility == Volatility::stable ? Volatility::busy : Volatility::live;
    generation_ = broken.generation + 1;
    wasted_ = 0;
    if (retry_at_ == UINT64_MAX) retry_at_ = visits_ + ((kRetryAfter * slots_.size()) << (2 * restarts_));
  }
}

void Site::note_end(const Slot& slot) {
  if (!slot.witness || slot.generation != generation_) return;
  wasted_ = slot.witness->hits < kArmingCost ? wasted_ + 1 : 0;
}

// A site that only wastes its witnesses closes for a while. One that has given up on some facts tries
// them again, since what changed during warm-up may have settled.
void Site::start_afresh() {
  if (wasted_ >= kMostWasted) closed_until_ = visits_ + (kRetryAfter << (2 * restarts_));
  restarts_ = std::min(restarts_ + 1, kMostRestarts);
  retry_at_ = UINT64_MAX;
  new_objects_in_a_row_ = 0;
  wasted_ = 0;
  ++generation_;
  slots_.clear();
  volatilities_.clear();
  times_blamed_.clear();
}

}  // namespace tripguard
