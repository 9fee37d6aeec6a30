// A site is a subtree that has witnesses, one for each object seen at its root. This file has the policy for
// when to make a witness, and for what to leave live after witnesses keep breaking.
#pragma once

#include "base/recent_map.h"
#include "witness/witness.h"

namespace tripguard {

class Site final : public Node::Memory {
 public:
  struct Visit {
    Rc<Witness> witness;      // verified; or null, and the subtree is to be walked live
    bool slow = false;        // this visit does work that the steady state does not
    bool sites_below = true;  // whether the walk should look for witnesses further down
  };

  // False where walking live is as cheap, or where the object is most likely made for this one call.
  static bool suits(const Node& node, PyObject* value) {
    return node.weight >= kLightest && !is_temporary_container(node, value);
  }

  // Looks for a witness, and arms one if this object has been here often enough. A witness that `check` has
  // verified is not scanned again.
  static Visit visit(const Node& node, PyObject* value, Scope& scope, uint64_t check);

 private:
  static constexpr uint32_t kLightest = 10;
  static bool is_temporary_container(const Node& node, PyObject* value);

  struct Slot {
    Rc<Witness> witness;  // null until the object has come back often enough
    uint64_t generation = 0;
    uint32_t returns = 0;
  };

  Visit note_new_object(PyObject* value);
  void adjust_patience();
  Visit arm(const Node& node, PyObject* value, Scope& scope);
  Slot& slot_for(PyObject* value);
  void learn_from(const Node& node, const Slot& broken);
  void note_end(const Slot& slot);
  void start_afresh();

  RecentMap<Slot> slots_;
  uint64_t visits_ = 0;
  uint64_t closed_until_ = 0;
  uint64_t retry_at_ = UINT64_MAX;
  uint64_t generation_ = 0;  // rises when a volatility changes: older witnesses then teach nothing
  uint64_t new_objects_ = 0;
  uint64_t new_objects_in_a_row_ = 0;
  uint32_t wasted_ = 0;  // witnesses in a row that ended before they had paid for themselves
  uint32_t restarts_ = 0;
  uint32_t patience_ = 1;  // how often an object must come back to get a witness
  int64_t debt_ = 0;       // in live walks: what arming has cost lately, less what hits have saved
  bool has_armed_since_new_object_ = false;
  Volatilities volatilities_;
  std::unordered_map<uint32_t, uint8_t> times_blamed_;
};

}  // namespace tripguard
