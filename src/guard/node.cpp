#include "guard/node.h"

#include <algorithm>
#include <unordered_map>

namespace tripguard {

struct NodeTable : std::unordered_multimap<uint64_t, const Node*> {};

Rc<const Node> Node::make(std::vector<Rc<const Guard>> guards, std::vector<Edge> edges, bool kept) {
  const auto node = tripguard::make<Node>();
  uint64_t hash = kept ? 1 : 2;
  uint64_t weight = 1 + guards.size();
  for (const auto& guard : guards) hash = mix(hash, address_of(guard.get()));
  for (Edge& edge : edges) {
    hash = mix(mix(hash, address_of(edge.step.get())), address_of(edge.node.get()));
    edge.offset = node->size;
    node->size += edge.node->size;
    node->depth_ = std::max(node->depth_, edge.node->depth_ + 1);
    weight += edge.node->weight;
  }
  if (node->depth_ > kDeepest || weight > kLargest) {
    PyErr_Format(PyExc_OverflowError, "sources may be %u steps deep, and %u with their guards in number",
                 kDeepest, kLargest);
    throw PythonError();
  }

  auto& instances = *state.nodes;
  for (auto [it, end] = instances.equal_range(hash); it != end; ++it) {
    const Node& known = *it->second;
    if (known.kept == kept && known.guards == guards && known.edges == edges) return Rc(&known);
  }
  node->guards = std::move(guards);
  node->edges = std::move(edges);
  node->kept = kept;
  node->weight = static_cast<uint32_t>(weight);
  node->hash_ = hash;
  instances.emplace(hash, node.get());
  return node;
}

Node::~Node() {
  auto& instances = *state.nodes;
  for (auto [it, end] = instances.equal_range(hash_); it != end; ++it) {
    if (it->second == this) {
      instances.erase(it);
      break;
    }
  }
}

const Node::Edge& Node::edge_towards(Position offset) const {
  return *(std::ranges::upper_bound(edges, offset, {}, &Edge::offset) - 1);
}

}  // namespace tripguard
