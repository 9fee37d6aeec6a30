// Works out what an attribute access would give without running it, and notes what that rests on.
//
// It follows CPython's rules for descriptors and `__getattr__`, and follows Python functions as long as
// they only read: properties, `nn.Module.__getattr__`, a `__getattribute__` that renames attributes.
// At anything else it gives up, and the access stays live.
#pragma once

#include <optional>
#include <span>

#include "watch/evidence.h"

namespace tripguard {

// The outcome of an operation.
struct Known {
  enum Form : uint8_t {
    unknown,
    missing,  // it raises AttributeError
    object,   // `value`
    method,   // `value`, bound to `self`
    super,    // super(value, self)
    text,     // some string, made for an error message
    error,    // some AttributeError, not raised yet
  };

  Known() = default;
  Known(Form kind, Seen first = {}, Seen second = {})  // NOLINT(google-explicit-constructor)
      : form(kind), value(first), self(second) {}
  static Known of(Seen seen) { return {object, seen}; }
  static Known of(bool truth) { return of(Seen{truth ? Py_True : Py_False}); }

  [[nodiscard]] bool is(Form other) const { return form == other; }
  // As Step::observe gives it.
  [[nodiscard]] std::optional<Seen> seen() const {
    return is(object) || is(missing) ? std::optional(value) : std::nullopt;
  }

  Form form = unknown;
  Seen value;
  Seen self;
};

class Prover {
 public:
  explicit Prover(Evidence& evidence) : evidence_(evidence) {}

  // Each `name` is an exact str that outlives the witness.
  Known attribute(Seen object, PyObject* name);
  Known generic_attribute(Seen object, PyObject* name);
  Known item(Seen container, Seen key);

 private:
  friend class Activation;

  // attributes.cpp
  Known builtin_getattro(getattrofunc getattro, Seen object, PyObject* name);
  Known module_attribute(Seen module, PyObject* name);
  Known class_attribute(Seen type, PyObject* name);
  Known make_super(Seen after, Seen self);
  Known super_attribute(Seen after, Seen self, PyObject* name);
  Known call_special(Seen object, Seen type, Seen special, PyObject* name);
  std::optional<bool> is_data_descriptor(Seen descriptor);
  // What `descriptor.__get__(instance, type)` gives. `instance` is empty for access through the class.
  Known bind(Seen descriptor, Seen instance, Seen type);
  Known read_member(Seen descriptor, Seen instance);
  Known read_getset(Seen descriptor, Seen instance);
  Known read_immutable(Seen descriptor, Seen instance);
  void same_definition(Seen descriptor);

  // operations.cpp
  Known call(const Known& callable, std::span<const Known> arguments);
  Known call_builtin(PyObject* callable, std::span<const Known> arguments);
  Known contains(Seen container, Seen key);
  std::optional<Seen> lookup(Seen dict, Seen key);
  std::optional<bool> truth(const Known& known);
  // A constant that outlives the witness, or null.
  PyObject* constant(const Known& known);

  // activation.cpp
  Known run(Seen function, std::span<const Known> arguments);

  Evidence& evidence_;
  int fuel_ = 2000;  // instructions, for all calls together
  int depth_ = 0;
};

}  // namespace tripguard
