// The fast evaluator: live guards for what is new, and witnesses for the rest.
#pragma once

#include "base/pool.h"
#include "guard/tree.h"
#include "witness/relation_plan.h"
#include "witness/sampler.h"

namespace tripguard {

// Checks one call, against one tree or against several in turn. A witness that they share is scanned once.
//
// Guards can run Python, which can do anything: so the check holds a reference to each object that it
// will use, from the moment that a witness vouches for it.
class Check : NonMovable {
 public:
  explicit Check(Scope& scope) : scope_(scope) {}

  bool passes(const Tree& tree, RelationPlans& plans);
  // The same, for a profile.
  bool passes(const Tree& tree, RelationPlans& plans, Sampler& sampler);

  // After a pass. They keep nothing else alive, since a graph may free what it has been given in a list.
  Pool<Outputs>::Lease outputs(const Conversion& conversion);
  // After a pass: the outputs as they were fetched.
  [[nodiscard]] std::vector<Ref> raw_outputs();
  // After a failure.
  [[nodiscard]] const Failure& failure() const { return failure_; }
  // False if a witness had to be armed, or a subtree was walked for want of one.
  [[nodiscard]] bool was_fast() const { return fast_; }
  // The nanoseconds that went into timing the check, and not into the check itself.
  [[nodiscard]] uint64_t sampling_overhead() const { return sampling_overhead_; }
  Scope& scope() { return scope_; }
  // Has every witness scanned again.
  void forget_scans() { id_ = next_serial(); }

 private:
  template <typename Clock>
  bool run(const Tree& tree, RelationPlans& plans, Clock& clock);
  template <typename Clock>
  bool visit(const Node& node, PyObject* value, Position position, bool use_sites, Clock& clock);
  template <typename Clock>
  bool follow(const Node::Edge& edge, PyObject* parent, Position position, bool use_sites, Clock& clock);
  template <typename Clock>
  bool fill_holes(Rc<Witness> verified, Position position, Clock& clock);
  template <typename Clock>
  bool guard_holds(const Node& node, uint32_t index, PyObject* value, Position position, Clock& clock);

  uint64_t id_ = next_serial();
  Scope& scope_;
  Pool<OwnedRefs>::Lease held_ = Pool<OwnedRefs>::lease();
  Pool<Walk>::Lease walk_ = Pool<Walk>::lease();
  Rc<RelationPlan> plan_;
  Failure failure_;
  Sampler* sampler_ = nullptr;
  uint64_t sampling_overhead_ = 0;
  bool fast_ = true;
};

}  // namespace tripguard
