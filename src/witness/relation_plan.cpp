#include "witness/relation_plan.h"

#include <algorithm>
#include <unordered_map>

namespace tripguard {

RelationPlan::RelationPlan(const Tree& tree, const Walk& walk) {
  const NoPython claim("the planning of relations");
  std::unordered_map<Position, Operand> known;
  for (const Walk::Hit& hit : walk.hits) {
    signature_.emplace_back(hit.position, hit.witness->serial);
    for (const Witness::Kept& kept : hit.witness->kept) known[hit.position + kept.offset] = {kept.object};
  }
  for (uint32_t i = 0; i < walk.live_positions.size(); ++i) known[walk.live_positions[i]] = {nullptr, i};

  for (uint32_t i = 0; i < tree.relations.size(); ++i) {
    std::vector<Operand> operands;
    for (const Position position : tree.relations[i]->operands()) operands.push_back(known.at(position));
    if (auto check = tree.relations[i]->specialize(std::move(operands)))
      open_.push_back({i, std::move(check)});
  }
  for (uint32_t i = 0; i < tree.outputs.size(); ++i) {
    const Operand output = known.at(tree.outputs[i]);
    stable_outputs_.push_back(output.stable);
    if (output.stable == nullptr) live_outputs_.push_back({i, output.live});
  }
}

bool RelationPlan::matches(const Walk& walk) const {
  return std::ranges::equal(signature_, walk.hits, [](const auto& expected, const Walk::Hit& hit) {
    return expected.first == hit.position && expected.second == hit.witness->serial;
  });
}

std::optional<uint32_t> RelationPlan::broken_relation(const Walk& walk) {
  for (const Open& open : open_) {
    if (!open.check->holds(walk.live_values.objects())) return open.relation;
  }
  return std::nullopt;
}

Rc<RelationPlan::Converted> RelationPlan::convert_stable(const Conversion& conversion) {
  // A tensor remembers the mode that it was made in, such as inference mode.
  const LocalKeys keys = thread_state::local_keys();
  if (converted_ && converted_->made_under == keys) return converted_;
  const auto made = make<Converted>();
  made->made_under = keys;
  for (const uint32_t output : conversion.outputs) {
    PyObject* value = stable_outputs_[output];
    if (value != nullptr && PyFloat_CheckExact(value)) {
      made->kept.emplace_back(output, Ref::checked(PyObject_CallOneArg(conversion.convert.get(), value)));
    } else {
      made->remaining.push_back(output);
    }
  }
  converted_ = made;
  return made;
}

// A graph can return its input, save it for the backward pass, or give it to an operator that keeps it. One
// that has done so once will do so again.
void RelationPlan::Converted::take_back() {
  std::vector<PrivateTensor> escaped;  // dropping these can run Python, so that waits until the end
  for (size_t i = kept.size(); i-- > 0;) {
    if (kept[i].second.is_still_private()) continue;
    remaining.push_back(kept[i].first);
    escaped.push_back(std::move(kept[i].second));
    kept.erase(kept.begin() + static_cast<std::ptrdiff_t>(i));
  }
  is_lent = false;
}

void RelationPlan::gather(const Walk& walk, const Conversion& conversion, Outputs& outputs) {
  const Rc<Converted> converted = conversion.outputs.empty() ? Rc<Converted>() : convert_stable(conversion);
  outputs.values = stable_outputs_;
  for (const LiveOutput& live : live_outputs_) {
    outputs.values[live.output] = walk.live_values.objects()[live.live];
  }
  const bool lends = converted && !std::exchange(converted->is_lent, true);
  if (lends) {
    outputs.lender = converted;
    for (const auto& [output, tensor] : converted->kept) outputs.values[output] = tensor.get();
  }
  outputs.owned.add_all(outputs.values);
  for (const uint32_t output : lends ? converted->remaining : conversion.outputs) {
    Ref result = Ref::checked(PyObject_CallOneArg(conversion.convert.get(), outputs.values[output]));
    outputs.values[output] = result.get();
    outputs.owned.add(std::move(result));
  }
}

Rc<RelationPlan> RelationPlans::find(const Tree& tree, const Walk& walk) {
  uint64_t key = 0;
  for (const Walk::Hit& hit : walk.hits) key = mix(mix(key, hit.position), hit.witness->serial);
  if (const Rc<RelationPlan>* known = known_.find(key); known != nullptr && (*known)->matches(walk))
    return *known;

  // Freeing a tensor can let another thread in, so what is dropped dies after the map is whole again.
  std::vector<Rc<RelationPlan>> dropped;
  auto made = make<RelationPlan>(tree, walk);
  auto& slot = known_.at(key, [&](const Rc<RelationPlan>& old, bool idle) {
    if (idle) dropped.push_back(old);
    return idle;
  });
  dropped.push_back(std::exchange(slot, made));
  return made;
}

}  // namespace tripguard
