// A guard says what must hold of one value.
#pragma once

#include <optional>

#include "base/kind.h"
#include "source/scope.h"
#include "watch/evidence.h"

namespace tripguard {

// A number that is the same for all values that pass some guard, such as a hash of a tensor's sizes. A value
// with another number is sure to fail. `read` runs no Python, and gives nothing where it cannot tell.
struct Discriminant {
  std::optional<uint64_t> (*read)(PyObject* value) = nullptr;
  uint64_t number = 0;
};

// Like a step, a guard must be safe on an object of any type.
class Guard : public Kind {
 public:
  static constexpr Family kFamily = Family::guard;
  static Rc<const Guard> make(std::string_view name, PyObject* arguments) {
    return Rc(static_cast<const Guard*>(intern(kFamily, name, arguments).get()));
  }

  // May run Python.
  virtual bool holds(PyObject* value, Scope& scope) const = 0;

  // Notes in `evidence` all that the verdict depends on, and so promises that holds() runs no Python for
  // this value. False if the verdict cannot be proven stable: then the guard stays live.
  virtual bool observe(Seen /*value*/, Evidence& /*evidence*/) const { return false; }

  // The verdict for a value that observe() has accepted.
  virtual bool observed_verdict(Seen value, Scope& scope) const { return holds(value.object, scope); }

  // `read` is null for a guard that has none.
  [[nodiscard]] virtual Discriminant discriminant() const { return {}; }
};

// True if it is proven that `object` has no such attribute.
bool observe_absence(Seen object, PyObject* name, Evidence& evidence);
bool lacks_attribute(PyObject* object, PyObject* name);

}  // namespace tripguard
