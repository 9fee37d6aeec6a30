// Python types for the per-call path, with no binding layer between the interpreter and the engine.
#pragma once

#include <array>
#include <new>
#include <span>

#include "base/ref.h"

#include <structmember.h>

namespace tripguard {

struct Call {
  PyObject* const* arguments;
  size_t flagged_count;
  PyObject* names;  // of the keyword arguments, which follow the others; may be null

  [[nodiscard]] std::span<PyObject* const> positional() const {
    return {arguments, static_cast<size_t>(PyVectorcall_NARGS(flagged_count))};
  }
  // There must be a positional argument.
  [[nodiscard]] Call without_first() const { return {arguments + 1, positional().size() - 1, names}; }
  Ref forward(PyObject* callable) const {
    return Ref::steal(PyObject_Vectorcall(callable, arguments, flagged_count, names));
  }
};

// Turns C++ exceptions into Python's. `body` gives a null Ref if it has set an error itself.
template <typename Body>
PyObject* guarded(Body body) noexcept {
  try {
    return body().release();
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_SystemError, error.what());
    return nullptr;
  }
}

// Makes T a callable Python object. T has `kName`, `Ref call(Call)` and `references()`, the owned objects
// that the collector should see. If `T::kIsMethod`, the object binds as a function does. If T has
// `assign`, it takes assignments to the attribute that it is.
template <typename T>
class Native {
 public:
  template <typename... Arguments>
  static Ref make(Arguments&&... arguments) {
    T value(std::forward<Arguments>(arguments)...);
    auto* self = kIsCollected ? PyObject_GC_New(Object, type()) : PyObject_New(Object, type());
    if (self == nullptr) throw PythonError();
    self->call = call;
    new (&self->value) T(std::move(value));
    if constexpr (kIsCollected) PyObject_GC_Track(self);
    return Ref::steal(as_object(self));
  }

  // Null for an object of another type.
  static T* from(PyObject* object) {
    return Py_IS_TYPE(object, type()) ? &reinterpret_cast<Object*>(object)->value : nullptr;
  }

 private:
  static constexpr bool kIsCollected = std::tuple_size_v<decltype(std::declval<T>().references())> != 0;

  struct Head {
    PyObject base;
    vectorcallfunc call;
  };
  struct Object : Head {
    T value;
  };

  static PyObject* call(PyObject* self, PyObject* const* arguments, size_t count, PyObject* names) noexcept {
    return guarded([&] { return reinterpret_cast<Object*>(self)->value.call({arguments, count, names}); });
  }

  static int traverse(PyObject* self, visitproc visit, void* arg) noexcept {
    Py_VISIT(Py_TYPE(self));
    for (PyObject* reference : reinterpret_cast<Object*>(self)->value.references()) Py_VISIT(reference);
    return 0;
  }

  static void deallocate(PyObject* self) noexcept {
    PyTypeObject* own_type = Py_TYPE(self);
    if constexpr (kIsCollected) PyObject_GC_UnTrack(self);
    reinterpret_cast<Object*>(self)->value.~T();
    (kIsCollected ? PyObject_GC_Del : PyObject_Free)(self);
    Py_DECREF(own_type);
  }

  static PyObject* bind(PyObject* self, PyObject* instance, PyObject* /*type*/) noexcept {
    return instance == nullptr || instance == Py_None ? Py_NewRef(self) : PyMethod_New(self, instance);
  }

  static PyTypeObject* type() {
    static PyTypeObject* const made = [] {
      static std::array<PyMemberDef, 2> members{
          {{"__vectorcalloffset__", T_PYSSIZET, offsetof(Head, call), READONLY, nullptr}, {}}};
      std::array<PyType_Slot, 6> slots{{{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                        {Py_tp_traverse, reinterpret_cast<void*>(traverse)},
                                        {Py_tp_dealloc, reinterpret_cast<void*>(deallocate)},
                                        {Py_tp_members, members.data()}}};
      if constexpr (requires { T::kIsMethod; }) slots[4] = {Py_tp_descr_get, reinterpret_cast<void*>(bind)};
      if constexpr (requires { &T::assign; }) {
        const descrsetfunc assign = [](PyObject* self, PyObject* instance, PyObject* value) {
          reinterpret_cast<Object*>(self)->value.assign(instance, value);
          return 0;
        };
        slots[4] = {Py_tp_descr_set, reinterpret_cast<void*>(assign)};
      }
      PyType_Spec spec{T::kName, sizeof(Object), 0,
                       Py_TPFLAGS_DEFAULT | (kIsCollected ? Py_TPFLAGS_HAVE_GC : 0U) |
                           Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_IMMUTABLETYPE |
                           Py_TPFLAGS_DISALLOW_INSTANTIATION,
                       slots.data()};
      return as_type(Ref::checked(PyType_FromSpec(&spec)).release());
    }();
    return made;
  }
};

}  // namespace tripguard
