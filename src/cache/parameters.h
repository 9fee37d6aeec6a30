// Binds a call's arguments to a Python function's parameters, as the interpreter would.
#pragma once

#include <vector>

#include "base/native_type.h"
#include "base/pool.h"

namespace tripguard {

class Parameters {
 public:
  // `self` may be null. False for a call that is unusual or invalid, which is then left to the interpreter.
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
  OwnedRefs made_;
};

}  // namespace tripguard
