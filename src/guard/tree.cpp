#include "guard/tree.h"

#include <algorithm>

namespace tripguard {
namespace {

Rc<const Node> surroundings_of(const Node& root) {
  const auto end = std::ranges::find_if(root.edges, [](const Node::Edge& edge) {
    return edge.step->name() != "constant" || edge.node->weight > Tree::kLight;
  });
  return Node::make({}, {root.edges.begin(), end}, false);
}

class PlainWalk {
 public:
  PlainWalk(Scope& scope, bool exhaustive, Tree::Outcome& outcome)
      : scope_(scope), exhaustive_(exhaustive), outcome_(outcome) {}

  [[nodiscard]] bool goes_on() const { return exhaustive_ || outcome_.failures.empty(); }

  void visit(const Node& node, PyObject* value, Position position) {
    scope_.set_torch_function_off(position != 0);
    for (uint32_t i = 0; i < node.guards.size() && goes_on(); ++i) {
      if (node.guards[i]->holds(value, scope_)) continue;
      outcome_.failures.push_back({Failure::Of::guard, position, i});
      if (node.guards[i]->name() == "type") return;
    }
    scope_.set_torch_function_off(true);
    for (const Node::Edge& edge : node.edges) {
      if (!goes_on()) return;
      const Position below = position + edge.offset;
      outcome_.values[below] = edge.step->fetch(value, scope_);
      if (outcome_.values[below]) {
        visit(*edge.node, outcome_.values[below].get(), below);
      } else {
        outcome_.failures.push_back({Failure::Of::step, below, 0});
      }
    }
  }

 private:
  Scope& scope_;
  bool exhaustive_;
  Tree::Outcome& outcome_;
};

}  // namespace

Tree::Tree(Rc<const Node> root_node, std::vector<Rc<const Relation>> all_relations,
           std::vector<Position> wanted)
    : root(std::move(root_node)),
      surroundings(surroundings_of(*root)),
      relations(std::move(all_relations)),
      outputs(std::move(wanted)) {
  const auto require_kept = [&](Position position) {
    if (position == 0 || !path(position).back()->node->kept)
      raise(PyExc_ValueError, "this value is not kept");
  };
  std::ranges::for_each(outputs, require_kept);
  for (const auto& relation : relations) std::ranges::for_each(relation->operands(), require_kept);
}

std::vector<const Node::Edge*> Tree::path(Position position) const {
  if (position >= root->size) raise(PyExc_IndexError, "no such position in the tree");
  std::vector<const Node::Edge*> edges;
  for (const Node* node = root.get(); position != 0; node = edges.back()->node.get()) {
    edges.push_back(&node->edge_towards(position));
    position -= edges.back()->offset;
  }
  return edges;
}

Tree::Outcome Tree::evaluate(Scope& scope, bool exhaustive) const {
  Outcome outcome{{}, std::vector<Ref>(root->size)};
  PlainWalk walk(scope, exhaustive, outcome);
  walk.visit(*root, Py_None, 0);
  for (uint32_t i = 0; i < relations.size() && walk.goes_on(); ++i) {
    std::vector<PyObject*> values;
    for (const Position operand : relations[i]->operands()) values.push_back(outcome.values[operand].get());
    if (std::ranges::count(values, nullptr) == 0 && !relations[i]->holds(values)) {
      outcome.failures.push_back({Failure::Of::relation, 0, i});
    }
  }
  return outcome;
}

}  // namespace tripguard
