// Which exceptions belong to a guard, and which to the program that was running it.
#include <Python.h>
#include <frameobject.h>

#include <algorithm>
#include <span>

#include "base/cpython.h"

namespace tripguard {
namespace {

std::span<PyObject* const> items_of(PyObject* sequence) {
  return {PySequence_Fast_ITEMS(sequence), static_cast<size_t>(PySequence_Fast_GET_SIZE(sequence))};
}

// CPython passes a signal handler the frame that it interrupts, which is also the frame before the handler's.
bool is_signal_handler(PyFrameObject* frame) {
  const Ref interrupted = Ref::steal(as_object(PyFrame_GetBack(frame)));
  const Ref variables = Ref::steal(interrupted ? PyFrame_GetLocals(frame) : nullptr);
  const Ref values = Ref::steal(variables ? PyMapping_Values(variables.get()) : nullptr);
  PyErr_Clear();
  return values && std::ranges::any_of(items_of(values.get()), [&](PyObject* value) {
           return value == interrupted.get() ||
                  (PyTuple_CheckExact(value) && std::ranges::count(items_of(value), interrupted.get()) != 0);
         });
}

bool comes_from_signal_handler(PyObject* error) {
  const Ref first = Ref::steal(PyException_GetTraceback(error));
  for (auto* it = reinterpret_cast<PyTracebackObject*>(first.get()); it != nullptr; it = it->tb_next) {
    if (is_signal_handler(it->tb_frame)) return true;
  }
  return false;
}

}  // namespace

void clear_guard_error() {
  if (PyErr_Occurred() == nullptr) return;
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw PythonError();
  Ref error = cpython::take_error();
  if (!comes_from_signal_handler(error.get())) return;
  cpython::restore_error(std::move(error));
  throw PythonError();
}

}  // namespace tripguard
