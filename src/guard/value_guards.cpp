// Guards on an object's class, identity, value and attributes.
#include <bit>
#include <cmath>

#include "base/constants.h"
#include "guard/guard.h"
#include "source/prover.h"

namespace tripguard {

bool observe_absence(Seen object, PyObject* name, Evidence& evidence) {
  return Prover(evidence).attribute(object, name).is(Known::missing);
}

bool lacks_attribute(PyObject* object, PyObject* name) {
  PyObject* value = nullptr;
  const bool lacks = attempt_is(cpython::optional_attribute(object, name, &value), false);
  Py_XDECREF(value);
  return lacks;
}

namespace {

std::optional<uint64_t> address_of_class(PyObject* value) { return address_of(Py_TYPE(value)); }
std::optional<uint64_t> address_of_object(PyObject* value) { return address_of(value); }
std::optional<uint64_t> hash_of_scalar(PyObject* value) {
  if (!PyLong_CheckExact(value) && !PyUnicode_CheckExact(value)) return std::nullopt;
  return PyObject_Hash(value);
}

// The class has this address. Whoever builds the guard must drop it when that class dies.
class TypeIs : public Guard {
 public:
  explicit TypeIs(Arguments arguments) : address_(arguments.bits(0)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    return address_of(Py_TYPE(value)) == address_;
  }
  bool observe(Seen value, Evidence& evidence) const override {
    evidence.same_class(value);
    return true;
  }
  [[nodiscard]] Discriminant discriminant() const override { return {address_of_class, address_}; }

 private:
  uint64_t address_;
};

// The same, but an instance of a stand-in class is judged by the object in one of its attributes.
class UnwrappedTypeIs : public Guard {
 public:
  explicit UnwrappedTypeIs(Arguments arguments)
      : address_(arguments.bits(0)), stand_in_(arguments.object(1)), attribute_(arguments.text(2)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    const int wrapped = PyObject_IsInstance(value, stand_in_);
    if (wrapped == 0) return address_of(Py_TYPE(value)) == address_;
    const Ref real = attempt(wrapped < 0 ? nullptr : PyObject_GetAttr(value, attribute_));
    return real && address_of(Py_TYPE(real.get())) == address_;
  }

 private:
  uint64_t address_;
  PyObject* stand_in_;
  PyObject* attribute_;
};

// The object has, or has not, this address. Whoever builds the guard must drop it when that object dies.
template <bool wanted>
class Identity : public Guard {
 public:
  explicit Identity(Arguments arguments) : address_(arguments.bits(0)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    return (address_of(value) == address_) == wanted;
  }
  bool observe(Seen /*value*/, Evidence& /*evidence*/) const override { return true; }
  [[nodiscard]] Discriminant discriminant() const override {
    return wanted ? Discriminant{address_of_object, address_} : Discriminant{};
  }

 private:
  uint64_t address_;
};

// Notes the contents of nested lists and tuples of constants. A part that is `expected` itself is
// equal by its address.
// An expected list may be shared with the user, so it is observed too.
bool observe_contents(Seen value, Seen expected, Evidence& evidence, int depth = 0) {
  constexpr int kDeepest = 32;
  if (value.object == expected.object) return true;
  if (is_constant(value.object) && is_constant(expected.object)) return true;
  if (depth == kDeepest || Py_TYPE(value.object) != Py_TYPE(expected.object) ||
      !(PyList_CheckExact(value.object) || PyTuple_CheckExact(value.object))) {
    return false;
  }
  evidence.typed(value);
  evidence.typed(expected);
  const Py_ssize_t size = evidence.sequence_size(value);
  if (evidence.sequence_size(expected) != size) return false;
  for (Py_ssize_t i = 0; i < size; ++i) {
    if (!observe_contents(evidence.sequence_item(value, i), evidence.sequence_item(expected, i), evidence,
                          depth + 1))
      return false;
  }
  return true;
}

// With `exact`, see exactly_equal(). Without, the same class and `==`.
template <bool exact>
class Equals : public Guard {
 public:
  explicit Equals(Arguments arguments) : expected_(arguments.object(0)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    if (value == expected_) return true;
    if (exact) return exactly_equal(value, expected_);
    return Py_TYPE(value) == Py_TYPE(expected_) &&
           attempt_is(PyObject_RichCompareBool(value, expected_, Py_EQ));
  }
  bool observe(Seen value, Evidence& evidence) const override {
    return observe_contents(value, {expected_}, evidence);
  }
  [[nodiscard]] Discriminant discriminant() const override {
    const auto hash = hash_of_scalar(expected_);
    return hash ? Discriminant{hash_of_scalar, *hash} : Discriminant{};
  }

 private:
  PyObject* expected_;
};

// A float that is NaN, or a complex number with such a part.
template <bool is_complex>
class IsNan : public Guard {
 public:
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    if (!is_complex) return PyFloat_CheckExact(value) && std::isnan(PyFloat_AS_DOUBLE(value));
    return PyComplex_CheckExact(value) &&
           (std::isnan(PyComplex_RealAsDouble(value)) || std::isnan(PyComplex_ImagAsDouble(value)));
  }
  bool observe(Seen value, Evidence& /*evidence*/) const override {
    return value.anchored && is_constant(value.object);
  }
};

// A float or complex number with these very bits: -0.0 is not 0.0, and one NaN is not another.
class SameBits : public Guard {
 public:
  explicit SameBits(Arguments arguments)
      : type_(Py_TYPE(arguments.object(0))), bits_(bits_of(arguments.object(0))) {
    if (!bits_) raise(PyExc_TypeError, "expected a float or a complex number");
  }
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    return Py_IS_TYPE(value, type_) && bits_of(value) == bits_;
  }
  bool observe(Seen value, Evidence& /*evidence*/) const override {
    return value.anchored && is_constant(value.object);
  }

 private:
  using Bits = std::optional<std::array<uint64_t, 2>>;
  static Bits bits_of(PyObject* number) {
    if (PyFloat_CheckExact(number)) return {{std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(number)), 0}};
    if (!PyComplex_CheckExact(number)) return std::nullopt;
    return std::bit_cast<std::array<uint64_t, 2>>(PyComplex_AsCComplex(number));
  }

  PyTypeObject* type_;
  Bits bits_;
};

class LacksAttribute : public Guard {
 public:
  explicit LacksAttribute(Arguments arguments) : name_(arguments.text(0)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override { return lacks_attribute(value, name_); }
  bool observe(Seen value, Evidence& evidence) const override {
    return observe_absence(value, name_, evidence);
  }
  bool observed_verdict(Seen /*value*/, Scope& /*scope*/) const override { return true; }

 private:
  PyObject* name_;
};

// No class in this class's MRO has the name.
class TypeLacks : public Guard {
 public:
  explicit TypeLacks(Arguments arguments) : name_(arguments.text(0)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    return PyType_Check(value) && _PyType_Lookup(as_type(value), name_) == nullptr;
  }
  bool observe(Seen value, Evidence& evidence) const override {
    return PyType_Check(value.object) && evidence.type_lookup(value, name_);
  }

 private:
  PyObject* name_;
};

class Predicate : public Guard {
 public:
  explicit Predicate(Arguments arguments) : function_(arguments.callable(0)) {}
  bool holds(PyObject* value, Scope& /*scope*/) const override {
    return attempt_truth(PyObject_CallOneArg(function_, value));
  }

 private:
  PyObject* function_;
};

const Registration kKinds{
    maker<TypeIs>("type"),
    maker<UnwrappedTypeIs>("unwrapped_type"),
    maker<Identity<true>>("is"),
    maker<Identity<false>>("is_not"),
    maker<Equals<false>>("equals"),
    maker<Equals<true>>("exact"),
    maker<IsNan<false>>("float_nan"),
    maker<IsNan<true>>("complex_nan"),
    maker<SameBits>("same_bits"),
    maker<LacksAttribute>("lacks_attribute"),
    maker<TypeLacks>("type_lacks"),
    maker<Predicate>("predicate"),
};

}  // namespace

}  // namespace tripguard
