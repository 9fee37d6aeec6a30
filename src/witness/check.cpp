#include "witness/check.h"

#include "witness/site.h"

namespace tripguard {

bool Check::passes(const Tree& tree, Settlements& settlements) {
  walk_->clear();
  const Node& root = *tree.root;
  scope_.mute(false);
  for (uint32_t i = 0; i < root.guards.size(); ++i) {
    if (!guard_holds(root, i, Py_None, 0)) return false;
  }
  scope_.mute(true);
  for (const Node::Edge& edge : root.edges) {
    if (!follow(edge, Py_None, 0, true)) return false;
  }
  settlement_ = settlements.find(tree, *walk_);
  const auto broken = settlement_->broken_relation(*walk_);
  if (broken) failure_ = {Failure::Of::relation, 0, *broken};
  return !broken;
}

bool Check::guard_holds(const Node& node, uint32_t index, PyObject* value, Position position) {
  if (node.guards[index]->holds(value, scope_)) return true;
  failure_ = {Failure::Of::guard, position, index};
  return false;
}

bool Check::follow(const Node::Edge& edge, PyObject* parent, Position position, bool use_sites) {
  const Ref value = edge.step->fetch(parent, scope_);
  if (value) return visit(*edge.node, value.get(), position + edge.offset, use_sites);
  failure_ = {Failure::Of::step, position + edge.offset, 0};
  return false;
}

bool Check::visit(const Node& node, PyObject* value, Position position, bool use_sites) {
  if (use_sites && Site::suits(node, value)) {
    Site::Visit visit = Site::visit(node, value, scope_, id_);
    fast_ = fast_ && !visit.slow;
    if (visit.witness) return fill_holes(std::move(visit.witness), position);
    use_sites = visit.sites_below;
  }
  if (node.kept) {
    walk_->live_positions.push_back(position);
    walk_->live_values.add(Ref::borrow(value));
  }
  for (uint32_t i = 0; i < node.guards.size(); ++i) {
    if (!guard_holds(node, i, value, position)) return false;
  }
  for (const Node::Edge& edge : node.edges) {
    if (!follow(edge, value, position, use_sites)) return false;
  }
  return true;
}

bool Check::fill_holes(Rc<Witness> verified, Position position) {
  Witness& witness = *verified;
  walk_->hits.push_back({position, std::move(verified)});
  if (witness.pinned_by != id_) {
    witness.pinned_by = id_;
    outputs_->holding.add_all(witness.pins);
  }
  for (const Witness::Hole& hole : witness.holes) {
    const Position at = position + hole.offset;
    const bool holds = hole.edge != nullptr ? follow(*hole.edge, hole.object, at, true)
                                            : guard_holds(*hole.node, hole.guard, hole.object, at);
    if (!holds) return false;
  }
  return true;
}

Pool<Outputs>::Lease Check::outputs(const Conversion& conversion) {
  settlement_->gather(*walk_, conversion, *outputs_);
  return std::move(outputs_);
}

std::vector<Ref> Check::raw_outputs() {
  Outputs outputs;
  settlement_->gather(*walk_, {}, outputs);
  std::vector<Ref> values;
  values.reserve(outputs.values.size());
  for (PyObject* value : outputs.values) values.push_back(Ref::borrow(value));
  return values;
}

}  // namespace tripguard
