// The guard tree: a value's guards, and the steps to its parts.
#pragma once

#include <memory>
#include <vector>

#include "guard/guard.h"
#include "source/step.h"

namespace tripguard {

// A value's number in a depth-first walk of its tree.
using Position = uint32_t;

// Equal subtrees are one object. So the layers of a model, and the entries of a function, share their
// nodes, and with them the witnesses that hang there.
class Node final : public RefCounted {
 public:
  // Walks recurse, and must fit a thread's stack.
  static constexpr uint32_t kDeepest = 2000;
  static constexpr uint32_t kLargest = 1U << 24U;

  struct Edge {
    Rc<const Step> step;
    Rc<const Node> node;
    Position offset = 0;  // from the parent's position
    bool operator==(const Edge&) const = default;
  };

  // A place for `src/witness` to keep this subtree's witnesses, without this layer knowing their type.
  struct Memory : tripguard::NonMovable {
    virtual ~Memory() = default;
  };

  // Raises OverflowError past the limits above.
  static Rc<const Node> make(std::vector<Rc<const Guard>> guards, std::vector<Edge> edges, bool kept);
  ~Node() override;

  // The edge that leads to the descendant at this offset, which is not 0.
  [[nodiscard]] const Edge& edge_towards(Position offset) const;

  std::vector<Rc<const Guard>> guards;
  std::vector<Edge> edges;
  bool kept = false;    // a relation or the caller needs the value
  uint32_t size = 1;    // nodes in the subtree
  uint32_t weight = 1;  // nodes and guards in the subtree
  mutable std::unique_ptr<Memory> memory;

 private:
  uint32_t depth_ = 0;
  uint64_t hash_ = 0;
  InstanceCount<Counted::nodes> instance_count_;
};

}  // namespace tripguard
