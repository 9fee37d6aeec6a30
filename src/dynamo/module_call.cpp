#include "dynamo/module_call.h"

#include "base/cpython.h"
#include "dynamo/feed.h"
#include "dynamo/host.h"

namespace tripguard {
namespace {

Ref attribute(PyObject* module, PyObject* name) { return attempt(PyObject_GetAttr(module, name)); }

bool is_bound(PyObject* method, const Ref& function) {
  return method != nullptr && function && PyMethod_Check(method) &&
         PyMethod_GET_FUNCTION(method) == function.get();
}

// What `_call_impl` would call straight away, or null.
Ref forward_of(PyObject* module) {
  for (PyObject* name : {TRIPGUARD_NAME("_forward_hooks"), TRIPGUARD_NAME("_forward_pre_hooks"),
                         TRIPGUARD_NAME("_backward_hooks"), TRIPGUARD_NAME("_backward_pre_hooks")}) {
    const Ref hooks = attribute(module, name);
    if (!hooks || !(PyODict_CheckExact(hooks.get()) || PyDict_CheckExact(hooks.get())) ||
        PyDict_GET_SIZE(hooks.get()) != 0) {
      return {};
    }
  }
  return any_set(host().global_hooks) ? Ref() : attribute(module, TRIPGUARD_NAME("forward"));
}

// The same for `Module.__call__`.
Ref callee_of(PyObject* module) {
  if (attribute(module, TRIPGUARD_NAME("_compiled_call_impl")).get() != Py_None) return {};
  const Ref method = attribute(module, TRIPGUARD_NAME("_call_impl"));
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
  return Call{call.arguments + 1, arguments.size() - 1, call.names}.forward(native.get());
}

}  // namespace tripguard
