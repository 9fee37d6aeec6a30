// A relation says what must hold between several values.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/ref.h"
#include "base/shared.h"
#include "guard/node.h"

namespace tripguard {

// A value as a check knows it: fixed by the witnesses, or the nth of those that it fetches live.
struct Operand {
  PyObject* stable = nullptr;
  uint32_t live = 0;
  [[nodiscard]] PyObject* in(std::span<PyObject* const> live_values) const {
    return stable != nullptr ? stable : live_values[live];
  }
};

// The part of a relation that must still be checked on each call, once witnesses have fixed some operands.
struct RemainingCheck : NonMovable {
  virtual ~RemainingCheck() = default;
  // May run Python.
  virtual bool holds(std::span<PyObject* const> live_values) = 0;
};

class Relation : public RefCounted {
 public:
  explicit Relation(std::vector<Position> operands) : operands_(std::move(operands)) {}

  // All operands are one object.
  static Rc<const Relation> same(std::vector<Position> operands);
  // Operands with different labels are different objects or, `by_value`, different ints.
  static Rc<const Relation> apart(std::vector<Position> operands, std::vector<uint32_t> labels,
                                  bool by_value);
  // `function(*operands)` is true.
  static Rc<const Relation> predicate(std::vector<Position> operands, Ref function);
  // The same for tensors, where the answer depends only on their dtypes and their places in their storages.
  // With `separate_is_enough`, it is known to be true if no two of them overlap.
  static Rc<const Relation> by_layout(std::vector<Position> operands, Ref function, bool separate_is_enough);

  [[nodiscard]] const std::vector<Position>& operands() const { return operands_; }

  // May run Python.
  [[nodiscard]] virtual bool holds(std::span<PyObject* const> values) const = 0;

  // Checks the operands that witnesses fix, and gives the check that remains. Null if none does. Runs no
  // Python.
  [[nodiscard]] virtual std::unique_ptr<RemainingCheck> specialize(std::vector<Operand> operands) const;

 private:
  // True if holds() runs no Python for these values, and depends only on what a witness fixes.
  [[nodiscard]] virtual bool is_stable(std::span<PyObject* const> /*values*/) const { return false; }

  std::vector<Position> operands_;
};

}  // namespace tripguard
