// A guard says what must hold of one value.
#pragma once

#include <optional>
#include <span>

#include "base/kind.h"
#include "source/scope.h"
#include "watch/evidence.h"

namespace tripguard {

// A number that all values which pass some guard have in common, such as a hash of a tensor's sizes. Reading
// it runs no Python, and gives nothing where it cannot tell.
struct Sign {
  std::optional<uint64_t> (*read)(PyObject* value) = nullptr;
  uint64_t number = 0;
};

// Like a step, a guard must be safe on an object of any type.
class Guard : public Kind {
 public:
  static Rc<const Guard> make(std::string_view name, PyObject* arguments);

  // May run Python.
  virtual bool holds(PyObject* value, Scope& scope) const = 0;

  // Notes in `evidence` all that the verdict depends on, and so promises that holds() runs no Python for
  // this value. False if the verdict cannot be proven stable: then the guard stays live.
  virtual bool observe(Seen /*value*/, Evidence& /*evidence*/) const { return false; }

  // The verdict for a value that observe() has accepted.
  virtual bool observed_verdict(Seen value, Scope& scope) const { return holds(value.object, scope); }

  // With no reader if there is none.
  [[nodiscard]] virtual Sign sign() const { return {}; }
};

// True if it is proven that `object` has no such attribute.
bool observe_absence(Seen object, PyObject* name, Evidence& evidence);
bool lacks_attribute(PyObject* object, PyObject* name);

std::span<const Kind::Maker> value_guards();
std::span<const Kind::Maker> container_guards();
std::span<const Kind::Maker> tensor_guards();
std::span<const Kind::Maker> thread_guards();
std::span<const Kind::Maker> content_guards();
std::span<const Kind::Maker> memory_guards();

inline Rc<const Guard> Guard::make(std::string_view name, PyObject* arguments) {
  const auto kind = intern({value_guards(), container_guards(), tensor_guards(), thread_guards(),
                            content_guards(), memory_guards()},
                           name, arguments);
  return Rc(static_cast<const Guard*>(kind.get()));
}

}  // namespace tripguard
