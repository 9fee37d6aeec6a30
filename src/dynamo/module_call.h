// Skips the layers of Python between calling a module and its `forward`, where they have nothing to do.
#pragma once

#include "base/native_type.h"

namespace tripguard {

// If `callable` is a module's bound `__call__` or `_call_impl`, and that would only call `forward`, then that
// `forward`. Otherwise `callable`.
Ref skip_to_forward(PyObject* callable);

// What `_call_impl` would call straight away, or null.
Ref forward_of(PyObject* module);
// The native wrapper that `Module.__call__` would call as this module's `_call_impl`, or null.
Ref wrapper_of_class(PyObject* module);

// In place of the `__call__` of the module that torch.compile wraps around the user's.
class WrapperModuleCall {
 public:
  static constexpr const char* kName = "tripguard._core.WrapperModuleCall";

  WrapperModuleCall(Ref wrapper_class, Ref original)
      : wrapper_class_(std::move(wrapper_class)), original_(std::move(original)) {}
  Ref call(Call call);
  [[nodiscard]] std::array<PyObject*, 2> references() const {
    return {wrapper_class_.get(), original_.get()};
  }

 private:
  Ref wrapper_class_;
  Ref original_;
};

}  // namespace tripguard
