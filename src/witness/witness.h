// Proof that one object satisfies one subtree of guards, apart from its holes.
#pragma once

#include <unordered_map>
#include <vector>

#include "guard/node.h"
#include "watch/dict_watch.h"
#include "witness/scan.h"

namespace tripguard {

// Names the step that leads to a node, or that node's guards, by the node's offset in the subtree.
inline uint32_t step_origin(Position offset) { return offset * 2; }
inline uint32_t guards_origin(Position offset) { return (offset * 2) + 1; }

// How a step or guard is witnessed, given how often it has broken witnesses before.
enum class Volatility : uint8_t {
  stable,
  busy,  // repeats its lookups: its dict or class is written to, but its value stays
  live,  // a hole: its value keeps changing
};
using Volatilities = std::unordered_map<uint32_t, Volatility>;

class Witness final : public RefCounted {
 public:
  // What has to be evaluated live on each check: a step with its subtree, or else one guard.
  struct Hole {
    PyObject* object;
    const Node* node;
    const Node::Edge* edge;
    uint32_t guard;
    Position offset;  // of `node`
    // If set, the step is known to bind this function to `object`, however much Python it would run for that.
    PyObject* function = nullptr;
  };
  struct Kept {
    Position offset;
    PyObject* object;
  };
  struct Parts {
    PyObject* root = nullptr;
    Facts facts;
    std::vector<Hole> holes;
    std::vector<Kept> kept;
  };

  // Null if a guard fails. May run Python, though not between the last read and the return.
  static Rc<Witness> record(const Node& node, PyObject* value, Scope& scope,
                            const Volatilities& volatilities);
  explicit Witness(Parts parts);

  // Whether this thread's dispatch keys are such that the tensor guards still pass. A thread in another mode
  // fails here without ending the witness, which other calls can still use.
  [[nodiscard]] bool fits(Scope& scope) const {
    for (const KeysFact& fact : keys_) {
      if (scope.key_filter().apply(fact.own) != fact.effective) return false;
    }
    return true;
  }
  // The caller must hold the object that the witness was recorded for, or one at the same address.
  [[nodiscard]] bool holds() const {
    if (!dirty()) ++state.counters.scans;
    return holds_uncounted();
  }
  [[nodiscard]] bool holds_uncounted() const { return !dirty() && scan_.holds(); }
  [[nodiscard]] bool dirty() const { return watch_.dirty(); }
  // Who relied on what has changed.
  [[nodiscard]] std::vector<Provenance> blame() const;

  // These pointers are good from a true holds() until Python next runs. Taking a reference to each of
  // `needed` makes them good for longer.
  const std::vector<Hole> holes;
  const std::vector<Kept> kept;
  const std::vector<PyObject*> needed;

  const uint64_t serial;  // never reused
  uint64_t hits = 0;
  uint64_t verified_by = 0;  // the last check that scanned it and took references to `needed`

 private:
  DictWatch watch_;
  Scan scan_;
  std::vector<KeysFact> keys_;
  std::vector<Ref> owned_;
  InstanceCount<Counted::witnesses> instance_count_;
};

}  // namespace tripguard
