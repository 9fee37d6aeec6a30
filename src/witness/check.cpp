#include "witness/check.h"

#include "witness/site.h"

namespace tripguard {

template <typename Clock>
bool Check::run(const Tree& tree, RelationPlans& plans, Clock& clock) {
  walk_->clear();
  const Node& root = *tree.root;
  scope_.set_torch_function_off(false);
  for (uint32_t i = 0; i < root.guards.size(); ++i) {
    if (!guard_holds(root, i, Py_None, 0, clock)) return false;
  }
  scope_.set_torch_function_off(true);
  if (!visit(*tree.surroundings, Py_None, 0, true, clock)) return false;
  for (const Node::Edge& edge : std::span(root.edges).subspan(tree.surroundings->edges.size())) {
    if (!follow(edge, Py_None, 0, true, clock)) return false;
  }
  plan_ = plans.find(tree, *walk_);
  const auto broken = plan_->broken_relation(*walk_);
  clock.lap({Work::relations, 0, 0});
  if (broken) failure_ = {Failure::Of::relation, 0, *broken};
  return !broken;
}

template <typename Clock>
bool Check::guard_holds(const Node& node, uint32_t index, PyObject* value, Position position, Clock& clock) {
  const bool holds = node.guards[index]->holds(value, scope_);
  clock.lap({Work::guard, position, index});
  if (holds) return true;
  failure_ = {Failure::Of::guard, position, index};
  return false;
}

template <typename Clock>
bool Check::follow(const Node::Edge& edge, PyObject* parent, Position position, bool use_sites,
                   Clock& clock) {
  const Ref value = edge.step->fetch(parent, scope_);
  clock.lap({Work::step, position + edge.offset, 0});
  if (value) return visit(*edge.node, value.get(), position + edge.offset, use_sites, clock);
  failure_ = {Failure::Of::step, position + edge.offset, 0};
  return false;
}

template <typename Clock>
bool Check::visit(const Node& node, PyObject* value, Position position, bool use_sites, Clock& clock) {
  if (use_sites && Site::suits(node, value) && !scope_.is_made_for_this_call(value)) {
    Site::Visit visit = Site::visit(node, value, scope_, id_);
    if (visit.slow) [[unlikely]] {
      fast_ = false;
      if (sampler_ != nullptr) sampler_->take_blame(node, position);
    }
    if (visit.witness) return fill_holes(std::move(visit.witness), position, clock);
    use_sites = visit.sites_below;
  }
  if (node.kept) {
    walk_->live_positions.push_back(position);
    walk_->live_values.add(Ref::borrow(value));
  }
  for (uint32_t i = 0; i < node.guards.size(); ++i) {
    if (!guard_holds(node, i, value, position, clock)) return false;
  }
  for (const Node::Edge& edge : node.edges) {
    if (!follow(edge, value, position, use_sites, clock)) return false;
  }
  return true;
}

template <typename Clock>
bool Check::fill_holes(Rc<Witness> verified, Position position, Clock& clock) {
  Witness& witness = *verified;
  walk_->hits.push_back({position, std::move(verified)});
  if (witness.verified_by != id_) {
    assert(witness.holds_uncounted());  // nothing may have run since the site verified it
    witness.verified_by = id_;
    held_->add_all(witness.needed);
  }
  clock.lap({Work::witness, position, 0});
  for (const Witness::Hole& hole : witness.holes) {
    const Position at = position + hole.offset;
    if (hole.function != nullptr) {
      const Ref method = Ref::checked(PyMethod_New(hole.function, hole.object));
      clock.lap({Work::step, at + hole.edge->offset, 0});
      if (!visit(*hole.edge->node, method.get(), at + hole.edge->offset, true, clock)) return false;
      continue;
    }
    const bool holds = hole.edge != nullptr ? follow(*hole.edge, hole.object, at, true, clock)
                                            : guard_holds(*hole.node, hole.guard, hole.object, at, clock);
    if (!holds) return false;
  }
  return true;
}

bool Check::passes(const Tree& tree, RelationPlans& plans) {
  NoClock clock;
  return run(tree, plans, clock);
}

bool Check::passes(const Tree& tree, RelationPlans& plans, Sampler& sampler) {
  sampler_ = &sampler;
  bool verdict = false;
  if (sampler.is_due()) {
    Sample sample;
    verdict = run(tree, plans, sample);
    sampling_overhead_ += sampler.add(sample, verdict && fast_);
  } else {
    verdict = passes(tree, plans);
  }
  sampler_ = nullptr;
  return verdict;
}

Pool<Outputs>::Lease Check::outputs(const Conversion& conversion) {
  Pool<Outputs>::Lease outputs = Pool<Outputs>::lease();
  plan_->gather(*walk_, conversion, *outputs);
  return outputs;
}

std::vector<Ref> Check::raw_outputs() {
  Outputs outputs;
  plan_->gather(*walk_, {}, outputs);
  std::vector<Ref> values;
  values.reserve(outputs.values.size());
  for (PyObject* value : outputs.values) values.push_back(Ref::borrow(value));
  return values;
}

}  // namespace tripguard
