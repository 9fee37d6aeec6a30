#include "source/scope.h"

namespace tripguard {

PyObject* Scope::free_variable(size_t index) const {
  const auto end = static_cast<size_t>(code_->co_nlocalsplus);
  const size_t first = end - static_cast<size_t>(code_->co_nfreevars);
  if (index < first || index >= end) return nullptr;
  return PyCell_GET(PyTuple_GET_ITEM(closure_.get(), index - first));
}

PyObject* Scope::locals() {
  if (!locals_) {
    Ref locals = Ref::checked(PyDict_New());
    for (Py_ssize_t i = 0; i < code_->co_nlocalsplus; ++i) {
      PyObject* name = PyTuple_GET_ITEM(code_->co_localsplusnames, i);
      PyObject* value = local(name, static_cast<size_t>(i));
      if (value != nullptr && PyDict_SetItem(locals.get(), name, value) < 0) throw PythonError();
    }
    locals_ = std::move(locals);
  }
  return locals_.get();
}

}  // namespace tripguard
