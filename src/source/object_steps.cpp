// Steps out of the scope, and into objects, classes and functions.
#include "source/prover.h"
#include "source/step.h"

namespace tripguard {
namespace {

class Local : public Step {
 public:
  explicit Local(Arguments arguments) : name_(arguments.text(0)), index_(arguments.bits(1)) {}
  Ref fetch(PyObject* /*parent*/, Scope& scope) const override {
    return Ref::borrow(scope.local(name_, index_));
  }

 private:
  PyObject* name_;
  size_t index_;
};

class Locals : public Step {
 public:
  Ref fetch(PyObject* /*parent*/, Scope& scope) const override { return Ref::borrow(scope.locals()); }
};

class Constant : public Step {
 public:
  explicit Constant(Arguments arguments) : value_(arguments.object(0)) {}
  Ref fetch(PyObject* /*parent*/, Scope& /*scope*/) const override { return Ref::borrow(value_); }
  std::optional<Seen> observe(Seen /*parent*/, Evidence& /*evidence*/) const override { return Seen{value_}; }

 private:
  PyObject* value_;
};

// `getattr(parent, name)`, or with `generic`, `object.__getattribute__(parent, name)`.
template <bool generic>
class Attribute : public Step {
 public:
  explicit Attribute(Arguments arguments) : name_(Ref::borrow(arguments.text(0))) {
    PyObject* name = name_.release();
    PyUnicode_InternInPlace(&name);  // the method cache serves interned names only
    name_ = Ref::steal(name);
  }
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    return attempt((generic ? PyObject_GenericGetAttr : PyObject_GetAttr)(parent, name_.get()));
  }
  std::optional<Seen> observe(Seen parent, Evidence& evidence) const override {
    return prove(parent, evidence).seen();
  }
  std::optional<Method> observe_method(Seen parent, Evidence& evidence) const override {
    const Known known = prove(parent, evidence);
    if (!known.is(Known::method) || !PyFunction_Check(known.value.object)) return std::nullopt;
    return Method{known.value.object, known.self.object};
  }

 private:
  Known prove(Seen parent, Evidence& evidence) const {
    Prover prover(evidence);
    return generic ? prover.generic_attribute(parent, name_.get()) : prover.attribute(parent, name_.get());
  }

  Ref name_;
};

class InstanceDict : public Step {
 public:
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    // The generic getter would give a builtin class a second, empty dict.
    if (PyType_Check(parent)) return Ref::borrow(cpython::type_dict(as_type(parent)));
    return attempt(PyObject_GenericGetDict(parent, nullptr));
  }
  std::optional<Seen> observe(Seen parent, Evidence& evidence) const override {
    return PyType_Check(parent.object) ? evidence.type_dict(parent) : evidence.instance_dict(parent);
  }
};

class Type : public Step {
 public:
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    return Ref::borrow(as_object(Py_TYPE(parent)));
  }
  std::optional<Seen> observe(Seen parent, Evidence& evidence) const override {
    return evidence.typed(parent).type;
  }
};

class TypeDict : public Step {
 public:
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    return PyType_Check(parent) ? Ref::borrow(cpython::type_dict(as_type(parent))) : Ref();
  }
  std::optional<Seen> observe(Seen parent, Evidence& evidence) const override {
    if (!PyType_Check(parent.object)) return std::nullopt;
    return evidence.type_dict(parent);
  }
};

class TypeMro : public Step {
 public:
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    return PyType_Check(parent) ? Ref::borrow(as_type(parent)->tp_mro) : Ref();
  }
  std::optional<Seen> observe(Seen parent, Evidence& evidence) const override {
    if (!PyType_Check(parent.object)) return std::nullopt;
    return evidence.follow(&as_type(parent.object)->tp_mro, evidence.anchor(parent).level, Cause::type);
  }
};

// The raw attribute that a class's MRO gives, with no descriptor call.
class TypeLookup : public Step {
 public:
  explicit TypeLookup(Arguments arguments) : name_(arguments.text(0)) {}
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    return PyType_Check(parent) ? Ref::borrow(_PyType_Lookup(as_type(parent), name_)) : Ref();
  }
  std::optional<Seen> observe(Seen parent, Evidence& evidence) const override {
    return PyType_Check(parent.object) ? evidence.type_lookup(parent, name_) : std::nullopt;
  }

 private:
  PyObject* name_;
};

// A field of a function, or of the function behind a method.
template <PyObject* PyFunctionObject::* field>
class FunctionField : public Step {
 public:
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    if (PyObject* const* slot = wrapped(parent)) parent = *slot;
    return PyFunction_Check(parent) ? Ref::borrow(reinterpret_cast<PyFunctionObject*>(parent)->*field)
                                    : Ref();
  }
  std::optional<Seen> observe(Seen parent, Evidence& evidence) const override {
    if (PyObject* const* slot = wrapped(parent.object))
      parent = evidence.follow(slot, evidence.typed(parent).body);
    if (!PyFunction_Check(parent.object)) return std::nullopt;
    return evidence.follow(&(reinterpret_cast<PyFunctionObject*>(parent.object)->*field),
                           evidence.typed(parent).body);
  }

 private:
  static PyObject* const* wrapped(PyObject* method) {
    if (PyMethod_Check(method)) return &reinterpret_cast<PyMethodObject*>(method)->im_func;
    if (PyInstanceMethod_Check(method)) return &reinterpret_cast<PyInstanceMethodObject*>(method)->func;
    return nullptr;
  }
};

// None if it has died.
class Referent : public Step {
 public:
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    return PyWeakref_Check(parent) ? Ref::borrow(cpython::referent(parent)) : Ref();
  }
  std::optional<Seen> observe(Seen parent, Evidence& evidence) const override {
    if (!PyWeakref_Check(parent.object)) return std::nullopt;
    evidence.typed(parent);
    return evidence.referent(parent);
  }
};

class Call : public Step {
 public:
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    return attempt(PyObject_CallNoArgs(parent));
  }
};

class Apply : public Step {
 public:
  explicit Apply(Arguments arguments) : function_(arguments.callable(0)) {}
  Ref fetch(PyObject* parent, Scope& /*scope*/) const override {
    return attempt(PyObject_CallOneArg(function_, parent));
  }

 private:
  PyObject* function_;
};

const Registration kKinds{
    maker<Local>("local"),
    maker<Locals>("locals"),
    maker<Constant>("constant"),
    maker<Attribute<false>>("attribute"),
    maker<Attribute<true>>("generic_attribute"),
    maker<InstanceDict>("instance_dict"),
    maker<Type>("type"),
    maker<TypeDict>("type_dict"),
    maker<TypeMro>("type_mro"),
    maker<TypeLookup>("type_lookup"),
    maker<FunctionField<&PyFunctionObject::func_code>>("code"),
    maker<FunctionField<&PyFunctionObject::func_closure>>("closure"),
    maker<FunctionField<&PyFunctionObject::func_defaults>>("defaults"),
    maker<FunctionField<&PyFunctionObject::func_kwdefaults>>("kwdefaults"),
    maker<Referent>("referent"),
    maker<Call>("call"),
    maker<Apply>("apply"),
};

}  // namespace

}  // namespace tripguard
