#include "witness/site.h"

#include <algorithm>

#include "tensor/tensor.h"
#include "witness/gauge.h"

namespace tripguard {
namespace {

// Arming costs about this many live walks of the subtree.
constexpr uint64_t kArmingCost = 8;
constexpr uint32_t kMostWasted = 8;
// After this many new objects in a row, walking live is the site's steady state.
constexpr uint64_t kAlwaysNew = 64;
// Visits until a closed site opens, or until tempers are forgotten. Each time it is four times as long.
constexpr uint64_t kRespite = 8192;
constexpr uint32_t kMostSetbacks = 12;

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

bool Site::is_packaging(const Node& node, PyObject* value) {
  constexpr size_t kFewParts = 8;
  if (node.edges.size() > kFewParts) return false;
  return PyTuple_CheckExact(value) || PyDict_CheckExact(value) || PyList_CheckExact(value) ||
         PyMethod_Check(value) || is_tensor(value);
}

Site::Visit Site::visit(const Node& node, PyObject* value, Scope& scope, uint64_t check) {
  if (!node.memory) node.memory = std::make_unique<Site>();
  Site& site = static_cast<Site&>(*node.memory);
  if (switches.stress) return site.arm(node, value, scope);
  if (++site.visits_ < site.closed_until_) return {};
  if (site.visits_ >= site.forgive_at_) site.start_afresh();

  Slot* slot = site.slots_.find(address_of(value));
  if (slot == nullptr) return site.sight(value);
  site.sightings_in_a_row_ = 0;
  if (Witness* witness = slot->witness.get()) {
    if (!witness->fits(scope) && !witness->dirty()) return site.arm(node, value, scope);
    if (witness->pinned_by == check || witness->holds()) {
      ++witness->hits;
      return {slot->witness};
    }
  }
  return site.arm(node, value, scope);
}

Site::Slot& Site::slot_for(PyObject* value) {
  return slots_.at(address_of(value), [&](const Slot& slot, bool idle) {
    // A witness that broke young is kept: its object may come back, and then there is something to learn.
    const bool spent = slot.witness && slot.witness->dirty() && slot.witness->hits > kArmingCost;
    if (!idle && !spent) return false;
    note_end(slot);
    return true;
  });
}

Site::Visit Site::sight(PyObject* value) {
  slot_for(value);
  if (++sightings_in_a_row_ >= RecentMap<Slot>::kCapacity) wasted_ = kMostWasted;
  // The first object may well be the only one. If it is not, its parts may still be the same ones.
  const Visit visit{{}, sightings_in_a_row_ <= kAlwaysNew, ++sightings_ > 1};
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
  // Recording can run Python, and so visit this site, before it reads anything for the last time.
  Rc<Witness> witness = Witness::record(node, value, scope, Tempers(tempers_));
  if (witness) slot_for(value) = {witness, era_};
  return {std::move(witness), true, false};
}

void Site::learn_from(const Node& node, const Slot& broken) {
  std::vector<Provenance> blamed = broken.witness->blame();
  if (!blamed.empty()) ++counters.invalidations[static_cast<size_t>(blamed.front().cause)];
  Gauge::blame(node, blamed);
  note_end(broken);
  if (broken.era != era_) return;

  std::ranges::sort(blamed, {}, [](const Provenance& it) { return std::pair(it.origin, it.tag); });
  blamed.erase(std::ranges::unique(blamed, {}, &Provenance::origin).begin(), blamed.end());
  uint64_t cost = 0;
  for (const Provenance& it : blamed) cost += it.tag ? 1 : live_cost(node, it.origin);
  // Re-arming this seldom is cheaper than giving up on those facts.
  if (std::min<uint64_t>(cost, node.weight) * broken.witness->hits >= kArmingCost * node.weight) return;

  for (const Provenance& it : blamed) {
    if (++strikes_[it.origin] < 2) continue;
    strikes_.erase(it.origin);
    Temper& temper = tempers_[it.origin];
    temper = it.tag && temper == Temper::calm ? Temper::wary : Temper::live;
    era_ = broken.era + 1;
    wasted_ = 0;
    if (forgive_at_ == UINT64_MAX) forgive_at_ = visits_ + ((kRespite * slots_.size()) << (2 * setbacks_));
  }
}

void Site::note_end(const Slot& slot) {
  if (!slot.witness || slot.era != era_) return;
  wasted_ = slot.witness->hits < kArmingCost / 2 ? wasted_ + 1 : 0;
}

// A site that only wastes its witnesses closes for a while. One that has given up on some facts tries
// them again, since what changed during warm-up may have settled.
void Site::start_afresh() {
  if (wasted_ >= kMostWasted) closed_until_ = visits_ + (kRespite << (2 * setbacks_));
  setbacks_ = std::min(setbacks_ + 1, kMostSetbacks);
  forgive_at_ = UINT64_MAX;
  sightings_in_a_row_ = 0;
  wasted_ = 0;
  ++era_;
  slots_.clear();
  tempers_.clear();
  strikes_.clear();
}

}  // namespace tripguard
