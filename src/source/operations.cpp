// The prover's model of calls, subscripts, membership and truth.
#include <algorithm>
#include <cstring>
#include <vector>

#include "base/constants.h"
#include "source/prover.h"

namespace tripguard {
namespace {

bool is_builtin(PyObject* object, const char* name) {
  if (!PyCFunction_CheckExact(object)) return false;
  const auto* function = reinterpret_cast<PyCFunctionObject*>(object);
  return std::strcmp(function->m_ml->ml_name, name) == 0 && function->m_module != nullptr &&
         PyUnicode_CheckExact(function->m_module) &&
         PyUnicode_CompareWithASCIIString(function->m_module, "builtins") == 0;
}

// A dict whose class overrides nothing that the prover models.
bool is_plain_dict(PyObject* object) { return PyDict_CheckExact(object) || PyODict_CheckExact(object); }

}  // namespace

PyObject* Prover::constant(const Known& known) {
  if (!known.is(Known::object) || !is_constant(known.value.object)) return nullptr;
  return evidence_.own(Ref::borrow(known.value.object)).object;
}

std::optional<Seen> Prover::lookup(Seen dict, Seen key) {
  PyObject* fixed = constant(Known::of(key));
  if (fixed == nullptr || !is_plain_dict(dict.object)) return std::nullopt;
  evidence_.typed(dict);
  return evidence_.dict_item(dict, fixed);
}

Known Prover::item(Seen container, Seen key) {
  if ((PyTuple_CheckExact(container.object) || PyList_CheckExact(container.object)) &&
      PyLong_CheckExact(key.object)) {
    evidence_.typed(container);
    const Py_ssize_t index = PyNumber_AsSsize_t(constant(Known::of(key)), nullptr);
    const Seen found =
        evidence_.sequence_item(container, index < 0 ? index + Py_SIZE(container.object) : index);
    return found.object == nullptr ? Known() : Known::of(found);
  }
  const auto found = lookup(container, key);
  return found && found->object != nullptr ? Known::of(*found) : Known();
}

Known Prover::contains(Seen container, Seen key) {
  if (const auto found = lookup(container, key)) return Known::of(found->object != nullptr);
  PyObject* members = constant(Known::of(container));
  PyObject* member = constant(Known::of(key));
  // Searching a range is arithmetic on Python's ints, which runs signal handlers.
  if (members == nullptr || member == nullptr || PyRange_Check(members)) return {};
  const int found = PySequence_Contains(members, member);
  if (found >= 0) return Known::of(found != 0);
  clear_guard_error();
  return {};
}

std::optional<bool> Prover::truth(const Known& known) {
  if (PyObject* value = constant(known)) return attempt_is(PyObject_IsTrue(value));
  if (!known.is(Known::object)) return std::nullopt;
  PyObject* object = known.value.object;
  evidence_.typed(known.value);
  if (is_plain_dict(object)) return evidence_.dict_size(known.value) != 0;
  if (PyList_CheckExact(object) || PyTuple_CheckExact(object))
    return evidence_.sequence_size(known.value) != 0;
  return std::nullopt;
}

Known Prover::call(const Known& callable, std::span<const Known> arguments) {
  if (callable.is(Known::method)) {
    std::vector<Known> all{Known::of(callable.self)};
    all.insert(all.end(), arguments.begin(), arguments.end());
    return call(Known::of(callable.value), all);
  }
  if (!callable.is(Known::object)) return {};
  PyObject* target = callable.value.object;
  if (PyFunction_Check(target)) return run(callable.value, arguments);
  if (target == PyExc_AttributeError) return Known::error;
  if (!std::ranges::all_of(arguments, [](const Known& argument) { return argument.is(Known::object); }))
    return {};
  const bool is_descriptor =
      Py_IS_TYPE(target, &PyWrapperDescr_Type) || Py_IS_TYPE(target, &PyMethodDescr_Type);
  // Owning a builtin anchors it, and keeps nothing of the user's alive.
  const bool is_static = is_descriptor
                             ? !cpython::is_heap_type(PyDescr_TYPE(target))
                             : target == as_object(&PyType_Type) || target == as_object(&PySuper_Type) ||
                                   is_builtin(target, "getattr") || is_builtin(target, "hasattr");
  return is_static ? call_builtin(evidence_.own(Ref::borrow(target)).object, arguments) : Known();
}

Known Prover::call_builtin(PyObject* callable, std::span<const Known> arguments) {
  const size_t count = arguments.size();
  if (callable == as_object(&PyType_Type) && count == 1)
    return Known::of(evidence_.typed(arguments[0].value).type);
  if (count != 2 && count != 3) return {};
  const Seen first = arguments[0].value;
  const Seen second = arguments[1].value;
  if (callable == as_object(&PySuper_Type) && count == 2) return make_super(first, second);
  if (callable == _PyType_Lookup(&PyDict_Type, TRIPGUARD_NAME("get"))) {
    const auto found = lookup(first, second);
    if (!found) return {};
    if (found->object != nullptr) return Known::of(*found);
    return count == 3 ? arguments[2] : Known::of(Seen{Py_None});
  }

  if (!PyUnicode_CheckExact(second.object)) return {};
  PyObject* name = constant(arguments[1]);
  if (is_builtin(callable, "getattr")) {
    const Known found = attribute(first, name);
    return found.is(Known::missing) && count == 3 ? arguments[2] : found;
  }
  if (count != 2) return {};
  if (is_builtin(callable, "hasattr")) {
    const Known found = attribute(first, name);
    return found.is(Known::unknown) ? found : Known::of(!found.is(Known::missing));
  }
  if (Py_IS_TYPE(callable, &PyWrapperDescr_Type) &&
      PyObject_TypeCheck(first.object, PyDescr_TYPE(callable)) != 0) {
    const auto* wrapper = reinterpret_cast<PyWrapperDescrObject*>(callable);
    return builtin_getattro(reinterpret_cast<getattrofunc>(wrapper->d_wrapped), first, name);
  }
  return {};
}

}  // namespace tripguard
