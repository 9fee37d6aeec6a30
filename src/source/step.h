// A source is a path of steps from the scope to a value.
#pragma once

#include <optional>

#include "base/kind.h"
#include "source/scope.h"
#include "watch/evidence.h"

namespace tripguard {

// A step must be safe on an object of any type: no guard is promised to have run before it.
class Step : public Kind {
 public:
  static constexpr Family kFamily = Family::step;
  static Rc<const Step> make(std::string_view name, PyObject* arguments) {
    return Rc(static_cast<const Step*>(intern(kFamily, name, arguments).get()));
  }

  // Null if there is no such value. May run Python.
  virtual Ref fetch(PyObject* parent, Scope& scope) const = 0;

  // What fetch() would give, with all that this depends on noted in `evidence`. Runs no Python.
  // Empty if the result cannot be proven stable: then the step stays live.
  virtual std::optional<Seen> observe(Seen /*parent*/, Evidence& /*evidence*/) const { return std::nullopt; }

  // The same for a step that gives a new bound method each time: what that is made of.
  struct Method {
    PyObject* function;
    PyObject* self;
  };
  virtual std::optional<Method> observe_method(Seen /*parent*/, Evidence& /*evidence*/) const {
    return std::nullopt;
  }
};

}  // namespace tripguard
