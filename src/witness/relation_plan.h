// A tree's relations and outputs, specialised for one combination of witnesses. What the witnesses fix is
// checked once, and only the live operands cost anything on later calls.
#pragma once

#include <memory>
#include <vector>

#include "base/pool.h"
#include "base/recent_map.h"
#include "guard/tree.h"
#include "tensor/private_tensor.h"
#include "witness/witness.h"

namespace tripguard {

// The record of one walk over a tree. Walks that meet the same witnesses at the same positions also keep
// the same live positions, in the same order.
struct Walk {
  struct Hit {
    Position position;
    Rc<Witness> witness;
  };
  std::vector<Hit> hits;
  std::vector<Position> live_positions;
  OwnedRefs live_values;

  void clear() {
    hits.clear();
    live_positions.clear();
    live_values.clear();
  }
};

// An output that the caller wants as `convert(value)`. For a float that a witness fixes, the result is
// used again for as long as it stays private.
struct Conversion {
  Ref convert;
  std::vector<uint32_t> outputs;
};

class RelationPlan final : public RefCounted {
 public:
  RelationPlan(const Tree& tree, const Walk& walk);
  [[nodiscard]] bool matches(const Walk& walk) const;

  // The index of the first relation that fails, if one does.
  std::optional<uint32_t> broken_relation(const Walk& walk);

  // The caller must hold a reference to each output that a witness fixes.
  void gather(const Walk& walk, const Conversion& conversion, Outputs& outputs);

 private:
  struct Open {
    uint32_t relation;
    std::unique_ptr<RemainingCheck> check;
  };
  struct LiveOutput {
    uint32_t output;
    uint32_t live;
  };
  // The tensors made from stable floats. They serve one call at a time.
  struct Converted final : Lender {
    LocalKeys made_under;
    std::vector<std::pair<uint32_t, PrivateTensor>> kept;  // each with the index of its output
    std::vector<uint32_t> remaining;                       // the outputs to convert on each call
    bool is_lent = false;
    void take_back() override;
  };

  Rc<Converted> convert_stable(const Conversion& conversion);

  std::vector<std::pair<Position, uint64_t>> signature_;
  std::vector<Open> open_;
  std::vector<PyObject*> stable_outputs_;  // null where the output is live
  std::vector<LiveOutput> live_outputs_;
  Rc<Converted> converted_;
};

// The plans of one tree: one for each layer that shares the entry, say.
class RelationPlans {
 public:
  Rc<RelationPlan> find(const Tree& tree, const Walk& walk);

 private:
  RecentMap<Rc<RelationPlan>> known_;
};

}  // namespace tripguard
