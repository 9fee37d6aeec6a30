#include "dynamo/module_call.h"

#include "base/cpython.h"
#include "dynamo/evaluator.h"
#include "dynamo/feed.h"
#include "dynamo/host.h"

namespace tripguard {
namespace {

// Reads a module's attributes as `getattr` does. Where its class leaves lookups alone, that takes no call.
class Attributes {
 public:
  explicit Attributes(PyObject* module) : module_(module) {
    PyObject* name = TRIPGUARD_NAME("__getattribute__");
    static PyObject* const plain = _PyType_Lookup(&PyBaseObject_Type, name);
    if (cpython::dispatches_getattr(Py_TYPE(module)) && _PyType_Lookup(Py_TYPE(module), name) == plain) {
      own_ = attempt(PyObject_GenericGetDict(module, nullptr));
    }
  }

  // Null if that raises.
  Ref get(PyObject* name) {
    if (own_ && cpython::has_only_text_keys(own_.get())) {
      PyObject* shared = _PyType_Lookup(Py_TYPE(module_), name);
      if (shared == nullptr || shared == Py_None || PyFunction_Check(shared)) {
        if (PyObject* found = cpython::RepeatedLookup().find(own_.get(), name)) return Ref::borrow(found);
        if (shared == Py_None) return Ref::borrow(shared);
        if (shared != nullptr) return Ref::checked(PyMethod_New(Ref::borrow(shared).get(), module_));
      }
    }
    own_ = {};  // a getter may change the module's class or its dict
    return attempt(PyObject_GetAttr(module_, name));
  }

 private:
  PyObject* module_;
  Ref own_;
};

bool is_bound(PyObject* method, const Ref& function) {
  return method != nullptr && function && PyMethod_Check(method) &&
         PyMethod_GET_FUNCTION(method) == function.get();
}

// The `_call_impl` that `Module.__call__` would call, or null.
Ref call_impl_of(PyObject* module) {
  Attributes attributes(module);
  if (attributes.get(TRIPGUARD_NAME("_compiled_call_impl")).get() != Py_None) return {};
  return attributes.get(TRIPGUARD_NAME("_call_impl"));
}

// What `Module.__call__` would end by calling, or null.
Ref callee_of(PyObject* module) {
  const Ref method = call_impl_of(module);
  return is_bound(method.get(), host().module_call_impl) ? forward_of(PyMethod_GET_SELF(method.get()))
                                                         : Ref();
}

// Sets the flag by which other code knows that it runs inside a compiled module.
class InsideWrapper : NonMovable {
 public:
  InsideWrapper() { set(Py_True); }
  ~InsideWrapper() { set(prior_ ? prior_.get() : Py_False); }

 private:
  // The key is there, so this cannot fail.
  static void set(PyObject* value) { PyDict_SetItem(host().namespace_of_wrappers.get(), name(), value); }
  static PyObject* name() { return TRIPGUARD_NAME("_in_optimized_module"); }
  Ref prior_ = Ref::borrow(PyDict_GetItem(host().namespace_of_wrappers.get(), name()));
};

}  // namespace

Ref forward_of(PyObject* module) {
  Attributes attributes(module);
  for (PyObject* name : {TRIPGUARD_NAME("_forward_hooks"), TRIPGUARD_NAME("_forward_pre_hooks"),
                         TRIPGUARD_NAME("_backward_hooks"), TRIPGUARD_NAME("_backward_pre_hooks")}) {
    const Ref hooks = attributes.get(name);
    if (!hooks || !(PyODict_CheckExact(hooks.get()) || PyDict_CheckExact(hooks.get())) ||
        PyDict_GET_SIZE(hooks.get()) != 0) {
      return {};
    }
  }
  return any_set(host().global_hooks) ? Ref() : attributes.get(TRIPGUARD_NAME("forward"));
}

Ref wrapper_of_class(PyObject* module) {
  const Ref method = call_impl_of(module);
  if (!method || !PyMethod_Check(method.get()) || PyMethod_GET_SELF(method.get()) != module) return {};
  PyObject* function = PyMethod_GET_FUNCTION(method.get());
  if (!PyFunction_Check(function) || PyFunction_GET_CODE(function) != host().wrapper_code.get()) return {};
  return Ref::borrow(free_variable(function, TRIPGUARD_NAME("native")));
}

Ref skip_to_forward(PyObject* callable) {
  Ref forward;
  if (is_bound(callable, host().module_call)) {
    forward = callee_of(PyMethod_GET_SELF(callable));
  } else if (is_bound(callable, host().module_call_impl)) {
    forward = forward_of(PyMethod_GET_SELF(callable));
  }
  return forward ? forward : Ref::borrow(callable);
}

Ref WrapperModuleCall::call(Call call) {
  const Host& dynamo = host();
  // The capture of a CUDA graph knows by its frames that a module has run.
  if (state.evaluator->frame_listener != nullptr) return call.forward(original_.get());
  const auto arguments = call.positional();
  const bool is_plain = !arguments.empty() && Py_IS_TYPE(arguments[0], as_type(wrapper_class_.get())) &&
                        _PyType_Lookup(as_type(dynamo.module_class.get()), TRIPGUARD_NAME("__call__")) ==
                            dynamo.module_call.get();
  const Ref forward = is_plain ? callee_of(arguments[0]) : Ref();
  if (!forward) {
    count(StepAside::hooks);
    return call.forward(original_.get());
  }
  // Only our own wrapper is known to notice TorchScript tracing, for which `_call_impl` has a branch.
  if (!PyFunction_Check(forward.get()) || PyFunction_GET_CODE(forward.get()) != dynamo.wrapper_code.get()) {
    return call.forward(original_.get());
  }
  const Ref native = Ref::borrow(free_variable(forward.get(), TRIPGUARD_NAME("native")));
  const InsideWrapper inside;
  return call.without_first().forward(native.get());
}

}  // namespace tripguard
