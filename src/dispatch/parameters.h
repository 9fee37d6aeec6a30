// Binds a call's arguments to a Python function's parameters, as the interpreter would.
#pragma once

#include <vector>

#include "dispatch/native_type.h"
#include "witness/holding.h"

namespace tripguard {

class Parameters {
 public:
  // `self` may be null. False if the call is not a plain, valid one: the interpreter then has the say.
  bool bind(PyObject* function, PyObject* self, Call call);

  // In the order of the frame: positional, keyword-only, `*args`, `**kwargs`.
  [[nodiscard]] std::span<PyObject* const> values() const { return values_; }

  void clear() {
    values_.clear();
    made_.clear();
  }

 private:
  PyObject* keep(Ref object);
  bool bind_keywords(const PyCodeObject& code, Call call, PyObject* surplus);
  bool bind_defaults(PyObject* function, const PyCodeObject& code);

  std::vector<PyObject*> values_;
  Holding made_;
};

}  // namespace tripguard
