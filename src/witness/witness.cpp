#include "witness/witness.h"

#include <algorithm>

#include "source/routine.h"

namespace tripguard {
namespace {

class Recording {
 public:
  Recording(Scope& scope, const Volatilities& volatilities) : scope_(scope), volatilities_(volatilities) {}

  bool record(const Node& node, PyObject* root) {
    parts_.root = root;
    return visit(node, evidence_.root(root), 0);
  }

  std::vector<Ref> untranslated() { return std::move(evidence_.untranslated); }

  Rc<Witness> finish() {
    ++state.counters.armings;
    parts_.facts = evidence_.take();
    return make<Witness>(std::move(parts_));
  }

 private:
  bool visit(const Node& node, Seen value, Position offset) {
    if (node.kept) parts_.kept.push_back({offset, value.object});
    for (uint32_t i = 0; i < node.guards.size(); ++i) {
      const Guard& guard = *node.guards[i];
      if (!observed(guards_origin(offset), [&] { return guard.observe(value, evidence_); })) {
        parts_.holes.push_back({value.object, &node, nullptr, i, offset});
      } else if (!guard.observed_verdict(value, scope_)) {
        return false;
      }
    }
    for (const Node::Edge& edge : node.edges) {
      Seen part;
      const auto observe = [&] {
        const auto seen = edge.step->observe(value, evidence_);
        part = seen.value_or(Seen{});
        return seen.has_value();
      };
      if (!observed(step_origin(offset + edge.offset), observe)) {
        leave_live(node, edge, value, offset);
      } else if (part.object == nullptr || !visit(*edge.node, part, offset + edge.offset)) {
        return false;
      }
    }
    return true;
  }

  void leave_live(const Node& node, const Node::Edge& edge, Seen value, Position offset) {
    Step::Method method{nullptr, value.object};
    observed(step_origin(offset + edge.offset), [&] {
      const auto found = edge.step->observe_method(value, evidence_);
      method = found.value_or(method);
      return found.has_value();
    });
    parts_.holes.push_back({method.self, &node, &edge, 0, offset, method.function});
  }

  template <typename Observe>
  bool observed(uint32_t origin, Observe observe) {
    const auto known = volatilities_.find(origin);
    const Volatility volatility = known == volatilities_.end() ? Volatility::stable : known->second;
    const Evidence::Mark mark = evidence_.begin(origin, volatility == Volatility::busy);
    if (volatility != Volatility::live && observe()) return true;
    evidence_.abandon(mark);
    return false;
  }

  Scope& scope_;
  const Volatilities& volatilities_;
  Evidence evidence_;
  Witness::Parts parts_;
};

template <typename T, typename Key>
std::vector<T> distinct(std::vector<T> items, Key key) {
  std::ranges::sort(items, {}, key);
  items.erase(std::ranges::unique(items, {}, key).begin(), items.end());
  items.shrink_to_fit();
  return items;
}

// The objects that a check must keep alive. The root is among them because a check scans a witness only once,
// so no other object may take its address meanwhile.
std::vector<PyObject*> needed_objects(PyObject* root, const std::vector<Witness::Hole>& holes,
                                      const std::vector<Witness::Kept>& kept) {
  std::vector<PyObject*> needed{root};
  for (const auto& hole : holes) {
    needed.push_back(hole.object);
    if (hole.function != nullptr) needed.push_back(hole.function);
  }
  for (const auto& value : kept) needed.push_back(value.object);
  return distinct(std::move(needed), address_of);
}

}  // namespace

Rc<Witness> Witness::record(const Node& node, PyObject* value, Scope& scope,
                            const Volatilities& volatilities) {
  // Each round can uncover the functions that those of the last round call.
  constexpr int kRounds = 6;
  for (int round = 1;; ++round) {
    std::vector<Ref> untranslated;
    {
      Recording recording(scope, volatilities);
      if (!recording.record(node, value)) return {};
      untranslated = recording.untranslated();
      if (untranslated.empty() || round == kRounds) return recording.finish();
    }
    for (const Ref& code : untranslated) translate(code.get());
  }
}

Witness::Witness(Parts parts)
    : holes(std::move(parts.holes)),
      kept(std::move(parts.kept)),
      needed(needed_objects(parts.root, holes, kept)),
      serial(next_serial()),
      watch_(std::move(parts.facts.interests)),
      scan_(parts.facts),
      keys_(std::move(parts.facts.keys)),
      owned_(distinct(std::move(parts.facts.owned), [](const Ref& ref) { return address_of(ref.get()); })) {}

std::vector<Provenance> Witness::blame() const {
  if (!dirty()) return scan_.mismatches();
  std::vector<Provenance> blamed;
  for (const Interest& interest : watch_.interests()) {
    if (interest.touched) blamed.push_back({interest.origin, interest.cause, true});
  }
  return blamed;
}

}  // namespace tripguard
