// The prover's model of attribute access.
#include <algorithm>
#include <cstddef>
#include <string_view>

#include "base/constants.h"
#include "base/lazy_imports.h"
#include "source/prover.h"
#include "tensor/tensor.h"

#include <structmember.h>

namespace tripguard {
namespace {

// A getter that does no more than return a field.
struct FieldGetter {
  PyTypeObject* owner;
  std::string_view name;
  size_t offset;
  bool none_if_empty;
};

const std::array kFieldGetters = {
    FieldGetter{&PyCell_Type, "cell_contents", offsetof(PyCellObject, ob_ref), false},
    FieldGetter{&PyFunction_Type, "__code__", offsetof(PyFunctionObject, func_code), false},
    FieldGetter{&PyFunction_Type, "__defaults__", offsetof(PyFunctionObject, func_defaults), true},
    FieldGetter{&PyFunction_Type, "__kwdefaults__", offsetof(PyFunctionObject, func_kwdefaults), true},
    FieldGetter{&PyFunction_Type, "__name__", offsetof(PyFunctionObject, func_name), false},
    FieldGetter{&PyFunction_Type, "__qualname__", offsetof(PyFunctionObject, func_qualname), false},
    FieldGetter{&PyType_Type, "__name__", offsetof(PyHeapTypeObject, ht_name), false},
    FieldGetter{&PyType_Type, "__qualname__", offsetof(PyHeapTypeObject, ht_qualname), false},
    FieldGetter{&PyType_Type, "__mro__", offsetof(PyTypeObject, tp_mro), false},
    FieldGetter{&PyType_Type, "__bases__", offsetof(PyTypeObject, tp_bases), false},
};

// The interpreter rewrites the first two, and reading the third issues a warning.
constexpr std::array kUnstableCodeFields = {"_co_code_adaptive", "co_filename", "co_lnotab"};

PyObject* const* field_at(PyObject* object, size_t offset) {
  return reinterpret_cast<PyObject* const*>(reinterpret_cast<const char*>(object) + offset);
}

bool is_static_class(PyObject* object) {
  return PyType_Check(object) && !cpython::is_heap_type(as_type(object));
}

}  // namespace

Known Prover::attribute(Seen object, PyObject* name) {
  const Seen type = evidence_.typed(object).type;
  // These two decide what is in the slot.
  const auto first = evidence_.type_lookup(type, TRIPGUARD_NAME("__getattribute__"));
  const auto fallback = evidence_.type_lookup(type, TRIPGUARD_NAME("__getattr__"));
  if (!first || !fallback) return {};
  if (!cpython::dispatches_getattr(as_type(type.object))) {
    return builtin_getattro(as_type(type.object)->tp_getattro, object, name);
  }
  const Known found = call_special(object, type, *first, name);
  return found.is(Known::missing) && fallback->object != nullptr ? call_special(object, type, *fallback, name)
                                                                 : found;
}

Known Prover::call_special(Seen object, Seen type, Seen special, PyObject* name) {
  if (special.object == nullptr) return {};
  return call(bind(special, object, type), std::array{Known::of(Seen{name})});
}

Known Prover::builtin_getattro(getattrofunc getattro, Seen object, PyObject* name) {
  if (getattro == PyObject_GenericGetAttr) return generic_attribute(object, name);
  if (getattro == PyModule_Type.tp_getattro && PyModule_Check(object.object))
    return module_attribute(object, name);
  if (getattro == PyType_Type.tp_getattro && PyType_Check(object.object))
    return class_attribute(object, name);
  return {};
}

Known Prover::generic_attribute(Seen object, PyObject* name) {
  const Seen type = evidence_.typed(object).type;
  const auto inherited = evidence_.type_lookup(type, name);
  const auto overrides = inherited ? is_data_descriptor(*inherited) : std::nullopt;
  if (!inherited || !overrides) return {};
  if (*overrides) return bind(*inherited, object, type);

  // A tensor never has inline values, so an empty slot proves that it has no attributes.
  const auto dict = evidence_.instance_dict(object, is_tensor(object.object));
  if (!dict) return {};
  if (dict->object != nullptr) {
    const auto own = evidence_.dict_item(*dict, name);
    if (!own) return {};
    if (own->object != nullptr) return Known::of(*own);
  }
  return inherited->object == nullptr ? Known::missing : bind(*inherited, object, type);
}

Known Prover::module_attribute(Seen module, PyObject* name) {
  const Known found = generic_attribute(module, name);
  if (found.is(Known::object) && cpython::is_lazy_import(found.value.object)) return {};
  if (!found.is(Known::missing)) return found;
  if (cpython::kHasLazyImports) return {};
  const auto dict = evidence_.instance_dict(module);
  if (!dict || dict->object == nullptr) return {};
  const auto fallback = evidence_.dict_item(*dict, TRIPGUARD_NAME("__getattr__"));
  if (!fallback) return {};
  return fallback->object == nullptr ? found : call(Known::of(*fallback), std::array{Known::of(Seen{name})});
}

Known Prover::class_attribute(Seen type, PyObject* name) {
  const Seen metaclass = evidence_.typed(type).type;
  const auto inherited = evidence_.type_lookup(metaclass, name);
  const auto overrides = inherited ? is_data_descriptor(*inherited) : std::nullopt;
  if (!inherited || !overrides) return {};
  if (*overrides) return bind(*inherited, type, metaclass);
  const auto own = evidence_.type_lookup(type, name);
  if (!own) return {};
  if (own->object != nullptr) return bind(*own, {}, type);
  return inherited->object == nullptr ? Known::missing : bind(*inherited, type, metaclass);
}

Known Prover::make_super(Seen after, Seen self) {
  // super() raises unless the class is in the MRO. Looking any name up behind it proves that it is.
  const bool valid =
      !PyType_Check(self.object) &&
      evidence_.type_lookup(evidence_.typed(self).type, TRIPGUARD_NAME("__class__"), after.object);
  return valid ? Known(Known::super, after, self) : Known();
}

Known Prover::super_attribute(Seen after, Seen self, PyObject* name) {
  if (PyUnicode_CompareWithASCIIString(name, "__class__") == 0) return {};
  const Seen type = evidence_.typed(self).type;
  const auto found = evidence_.type_lookup(type, name, after.object);
  return found && found->object != nullptr ? bind(*found, self, type) : Known();
}

std::optional<bool> Prover::is_data_descriptor(Seen descriptor) {
  if (descriptor.object == nullptr) return false;
  const Seen type = evidence_.typed(descriptor).type;
  for (PyObject* name :
       {TRIPGUARD_NAME("__get__"), TRIPGUARD_NAME("__set__"), TRIPGUARD_NAME("__delete__")}) {
    if (!evidence_.type_lookup(type, name)) return std::nullopt;
  }
  return as_type(type.object)->tp_descr_get != nullptr && as_type(type.object)->tp_descr_set != nullptr;
}

Known Prover::bind(Seen descriptor, Seen instance, Seen type) {
  const Seen descriptor_type = evidence_.typed(descriptor).type;
  if (!evidence_.type_lookup(descriptor_type, TRIPGUARD_NAME("__get__"))) return {};
  const PyTypeObject* kind = as_type(descriptor_type.object);
  if (kind->tp_descr_get == nullptr) return Known::of(descriptor);
  if (kind == &PyStaticMethod_Type) return generic_attribute(descriptor, TRIPGUARD_NAME("__func__"));
  if (kind == &PyClassMethod_Type) {
    const Known function = generic_attribute(descriptor, TRIPGUARD_NAME("__func__"));
    if (!function.is(Known::object) || !PyFunction_Check(function.value.object)) return {};
    evidence_.typed(function.value);
    return {Known::method, function.value, type};
  }
  const bool is_method =
      kind == &PyFunction_Type || kind == &PyWrapperDescr_Type || kind == &PyMethodDescr_Type;
  if (!is_method && kind != &PyProperty_Type && kind != &PyMemberDescr_Type && kind != &PyGetSetDescr_Type) {
    return {};
  }
  if (instance.object == nullptr) return Known::of(descriptor);
  if (instance.object == Py_None) return {};  // to some descriptors, None means no instance
  if (kind == &PyProperty_Type) {
    return call(generic_attribute(descriptor, TRIPGUARD_NAME("fget")), std::array{Known::of(instance)});
  }
  if (kind != &PyFunction_Type) {
    same_definition(descriptor);
    if (PyObject_TypeCheck(instance.object, PyDescr_TYPE(descriptor.object)) == 0) return {};
  }
  if (is_method) return {Known::method, descriptor, instance};
  if (is_constant(instance.object) || PyCode_Check(instance.object))
    return read_immutable(descriptor, instance);
  return kind == &PyMemberDescr_Type ? read_member(descriptor, instance) : read_getset(descriptor, instance);
}

void Prover::same_definition(Seen descriptor) {
  if (descriptor.anchored) return;
  // Every builtin descriptor has its C definition in the field after the common ones.
  const uint32_t body = evidence_.typed(descriptor).body;
  evidence_.poll(field_at(descriptor.object, offsetof(PyDescrObject, d_type)), body);
  evidence_.poll(field_at(descriptor.object, sizeof(PyDescrObject)), body);
}

Known Prover::read_immutable(Seen descriptor, Seen instance) {
  if (PyCode_Check(instance.object)) {
    const auto is_named = [&](const char* name) {
      return PyUnicode_CompareWithASCIIString(PyDescr_NAME(descriptor.object), name) == 0;
    };
    if (std::ranges::any_of(kUnstableCodeFields, is_named)) return {};
    evidence_.anchor(instance);
  } else {
    evidence_.own(Ref::borrow(instance.object));
  }
  Ref value = attempt(Py_TYPE(descriptor.object)->tp_descr_get(descriptor.object, instance.object, nullptr));
  if (!value) return {};
  return is_constant(value.get()) || is_static_class(value.get()) ? Known::of(evidence_.own(std::move(value)))
                                                                  : Known();
}

Known Prover::read_member(Seen descriptor, Seen instance) {
  const PyMemberDef& member = *reinterpret_cast<PyMemberDescrObject*>(descriptor.object)->d_member;
  if (member.type != T_OBJECT && member.type != T_OBJECT_EX) return {};
  const Seen value = evidence_.follow(field_at(instance.object, static_cast<size_t>(member.offset)),
                                      evidence_.typed(instance).body);
  if (value.object != nullptr) return Known::of(value);
  return member.type == T_OBJECT ? Known::of(Seen{Py_None}) : Known::missing;
}

Known Prover::read_getset(Seen descriptor, Seen instance) {
  const PyGetSetDef& getset = *reinterpret_cast<PyGetSetDescrObject*>(descriptor.object)->d_getset;
  const PyTypeObject* owner = PyDescr_TYPE(descriptor.object);
  const std::string_view name = getset.name;
  const Evidence::Typed typed = evidence_.typed(instance);
  if (owner == &PyBaseObject_Type && name == "__class__") return Known::of(typed.type);
  if (cpython::gets_instance_dict(getset.get) && !PyType_Check(instance.object)) {
    const auto dict = evidence_.instance_dict(instance);
    return dict && dict->object != nullptr ? Known::of(*dict) : Known();
  }
  for (const FieldGetter& getter : kFieldGetters) {
    if (getter.owner != owner || getter.name != name) continue;
    if (is_static_class(instance.object)) {  // it has no heap fields, and cannot change
      return Known::of(evidence_.own(Ref::checked(getset.get(instance.object, getset.closure))));
    }
    const uint32_t level = owner == &PyType_Type ? evidence_.anchor(instance).level : typed.body;
    const Seen value = evidence_.follow(field_at(instance.object, getter.offset), level);
    if (value.object != nullptr) return Known::of(value);
    return getter.none_if_empty ? Known::of(Seen{Py_None}) : Known();
  }
  return {};
}

}  // namespace tripguard
