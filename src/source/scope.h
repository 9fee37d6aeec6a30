// Where sources start: one call's local variables, and the thread that makes the call.
#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "base/ref.h"
#include "base/shared.h"
#include "tensor/thread_state.h"

namespace tripguard {

class Scope : NonMovable {
 public:
  // Over a dict of locals. The scope borrows whatever it is given.
  explicit Scope(PyObject* locals) : locals_(Ref::borrow(locals)) {}
  // Over a call that has no frame yet: one value for each parameter of `function`.
  Scope(PyObject* function, PyCodeObject* code, std::span<PyObject* const> parameters)
      : code_(code),
        globals_(PyFunction_GET_GLOBALS(function)),
        closure_(Ref::borrow(PyFunction_GET_CLOSURE(function))),
        parameters_(parameters) {}
  ~Scope() { set_torch_function_off(false); }

  // Borrowed, or null. `index` is the variable's place in the frame.
  [[nodiscard]] PyObject* local(PyObject* name, size_t index) const {
    if (code_ != nullptr) return index < parameters_.size() ? parameters_[index] : free_variable(index);
    PyObject* value = PyDict_GetItemWithError(locals_.get(), name);
    if (value == nullptr) clear_guard_error();
    return value;
  }
  // Borrowed.
  PyObject* locals();
  // Borrowed. Null for a scope over a dict.
  [[nodiscard]] PyObject* globals() const { return globals_; }
  // True for the call's own `*args` and `**kwargs`, which no later call will have.
  [[nodiscard]] bool is_made_for_this_call(PyObject* value) const {
    if (code_ == nullptr) return false;
    const int named = code_->co_argcount + code_->co_kwonlyargcount;
    const auto packed = parameters_.subspan(static_cast<size_t>(named));
    return std::ranges::find(packed, value) != packed.end();
  }

  const thread_state::KeyFilter& key_filter() {
    if (!key_filter_) key_filter_ = thread_state::key_filter();
    return *key_filter_;
  }

  // Guards on thread state see `__torch_function__` as it is. Everything else runs with it off.
  void set_torch_function_off(bool off) {
    if (off && !prior_torch_function_) {
      prior_torch_function_ = thread_state::disable_torch_function();
    } else if (!off && prior_torch_function_) {
      thread_state::restore_torch_function(*prior_torch_function_);
      prior_torch_function_.reset();
    }
  }

 private:
  [[nodiscard]] PyObject* free_variable(size_t index) const;

  Ref locals_;
  PyCodeObject* code_ = nullptr;
  PyObject* globals_ = nullptr;
  Ref closure_;
  std::span<PyObject* const> parameters_;
  std::optional<thread_state::KeyFilter> key_filter_;
  std::optional<int> prior_torch_function_;
};

}  // namespace tripguard
