#include "cache/parameters.h"

#include <algorithm>

namespace tripguard {

PyObject* Parameters::keep(Ref object) {
  PyObject* kept = object.get();
  made_.add(std::move(object));
  return kept;
}

bool Parameters::bind(PyObject* function, PyObject* self, Call call) {
  const auto& code = *reinterpret_cast<PyCodeObject*>(keep(Ref::borrow(PyFunction_GET_CODE(function))));
  const auto positional = static_cast<size_t>(code.co_argcount);
  if (self != nullptr) values_.push_back(self);
  values_.insert(values_.end(), call.positional().begin(), call.positional().end());

  const size_t extra = values_.size() - std::min(values_.size(), positional);
  PyObject* rest = nullptr;
  if ((code.co_flags & CO_VARARGS) != 0) {
    rest = keep(Ref::checked(PyTuple_New(static_cast<Py_ssize_t>(extra))));
    for (size_t i = 0; i < extra; ++i) PyTuple_SET_ITEM(rest, i, Py_NewRef(values_[positional + i]));
  } else if (extra != 0) {
    return false;
  }
  values_.resize(positional);
  values_.resize(positional + static_cast<size_t>(code.co_kwonlyargcount));

  PyObject* surplus = (code.co_flags & CO_VARKEYWORDS) != 0 ? keep(Ref::checked(PyDict_New())) : nullptr;
  if (!bind_keywords(code, call, surplus) || !bind_defaults(function, code)) return false;
  if (rest != nullptr) values_.push_back(rest);
  if (surplus != nullptr) values_.push_back(surplus);
  return true;
}

bool Parameters::bind_keywords(const PyCodeObject& code, Call call, PyObject* surplus) {
  if (call.names == nullptr) return true;
  PyObject** names = PySequence_Fast_ITEMS(code.co_localsplusnames);
  PyObject** begin = names + code.co_posonlyargcount;
  PyObject** end = names + values_.size();
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(call.names); ++i) {
    PyObject* name = PyTuple_GET_ITEM(call.names, i);
    PyObject* value = call.arguments[call.positional().size() + static_cast<size_t>(i)];
    if (!PyUnicode_CheckExact(name)) return false;
    PyObject** found = std::find(begin, end, name);
    if (found == end && PyUnicode_CHECK_INTERNED(name) == 0) {  // the parameters' names are interned
      found = std::find_if(begin, end, [&](PyObject* it) { return PyUnicode_Compare(it, name) == 0; });
    }
    if (found != end) {
      if (std::exchange(values_[static_cast<size_t>(found - names)], value) != nullptr) return false;
    } else if (surplus == nullptr) {
      return false;
    } else if (PyDict_SetItem(surplus, name, value) < 0) {
      throw PythonError();
    }
  }
  return true;
}

bool Parameters::bind_defaults(PyObject* function, const PyCodeObject& code) {
  for (Py_ssize_t i = 0; i < std::ssize(values_); ++i) {
    PyObject*& value = values_[static_cast<size_t>(i)];
    if (value != nullptr) continue;
    if (i < code.co_argcount) {
      PyObject* defaults = PyFunction_GET_DEFAULTS(function);
      const Py_ssize_t index = defaults == nullptr ? -1 : i - code.co_argcount + PyTuple_GET_SIZE(defaults);
      if (index >= 0) value = PyTuple_GET_ITEM(defaults, index);
    } else if (PyObject* defaults = PyFunction_GET_KW_DEFAULTS(function)) {
      value = PyDict_GetItem(defaults, PyTuple_GET_ITEM(code.co_localsplusnames, i));
    }
    if (value == nullptr) return false;
    keep(Ref::borrow(value));
  }
  return true;
}

}  // namespace tripguard
