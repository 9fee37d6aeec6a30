// All that one entry requires, and the plain evaluator that defines what it means.
#pragma once

#include <vector>

#include "guard/node.h"
#include "guard/relation.h"

namespace tripguard {

// Where a check failed.
struct Failure {
  enum class Of : uint8_t { step, guard, relation };
  Of of = Of::step;
  Position position = 0;  // of the value that could not be fetched, or that failed a guard
  uint32_t index = 0;     // among that node's guards, or among the relations
};

// The root stands for the scope. Its guards run first, with `__torch_function__` as the caller has it.
// The relations run last, in order.
class Tree final : public RefCounted {
 public:
  static constexpr uint32_t kLight = 48;  // the greatest weight of an edge in `surroundings`

  // Raises ValueError unless each operand and output is the position of a kept node.
  Tree(Rc<const Node> root_node, std::vector<Rc<const Relation>> all_relations, std::vector<Position> wanted);

  // The edges from the root to this position.
  [[nodiscard]] std::vector<const Node::Edge*> path(Position position) const;

  struct Outcome {
    std::vector<Failure> failures;
    std::vector<Ref> values;  // by position; null where the walk did not get
  };
  // Evaluates every guard live. With `exhaustive` it goes on after a failure, though not below a value
  // of the wrong class.
  Outcome evaluate(Scope& scope, bool exhaustive) const;

  const Rc<const Node> root;
  // The root's first edges, as far as they are light and start from constants: globals, classes and settings.
  // Each is too small for a witness of its own, so they share one. This node stands at the root's position.
  const Rc<const Node> surroundings;
  const std::vector<Rc<const Relation>> relations;
  const std::vector<Position> outputs;  // the values that a passing check hands to its caller

 private:
  InstanceCount<Counted::trees> instance_count_;
};

}  // namespace tripguard
