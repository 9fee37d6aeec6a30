#include "plan/parts.h"

#include "base/cpython.h"

namespace tripguard {

Ref list_of(std::span<PyObject* const> values) {
  Ref list = Ref::checked(PyList_New(std::ssize(values)));
  for (size_t i = 0; i < values.size(); ++i) PyList_SET_ITEM(list.get(), i, Py_NewRef(values[i]));
  return list;
}

Ref tuple_of(std::span<PyObject* const> values) {
  Ref tuple = Ref::checked(PyTuple_New(std::ssize(values)));
  for (size_t i = 0; i < values.size(); ++i) PyTuple_SET_ITEM(tuple.get(), i, Py_NewRef(values[i]));
  return tuple;
}

Ref as_list(Ref result) {
  PyObject* const value = result.get();
  if (PyList_Check(value)) return result;
  if (!PyTuple_Check(value)) return list_of({&value, 1});
  return list_of({PySequence_Fast_ITEMS(value), static_cast<size_t>(PyTuple_GET_SIZE(value))});
}

PyObject* item_at(PyObject* list, int64_t index) {
  PyObject* item = PyList_GetItem(list, index);
  if (item == nullptr) throw PythonError();
  return item;
}

void replace_item(PyObject* list, int64_t index, Ref value) {
  if (PyList_SetItem(list, index, value.release()) < 0) throw PythonError();
}

PyObject* described(PyObject* object, PyObject* describe) {
  const Ref attributes = Ref::checked(PyObject_GenericGetDict(object, nullptr));
  PyObject* name = TRIPGUARD_NAME("_tripguard_plan");
  if (PyObject* known = cpython::RepeatedLookup().find(attributes.get(), name)) return known;
  const Ref made = Ref::checked(PyObject_CallOneArg(describe, object));
  // Another thread may have been quicker, and be using its own.
  PyObject* kept = PyDict_SetDefault(attributes.get(), name, made.get());
  if (kept == nullptr) throw PythonError();
  return kept;
}

Ref call_boxed(PyObject* graph, PyObject* inputs, PyObject* context) {
  if (context == nullptr) return Ref::checked(PyObject_CallOneArg(graph, inputs));
  const Ref manager = Ref::checked(PyObject_CallNoArgs(context));
  call_method(manager.get(), TRIPGUARD_NAME("__enter__"));
  Ref result = Ref::steal(PyObject_CallOneArg(graph, inputs));
  Ref error = result ? Ref() : cpython::take_error();
  Ref::checked(PyObject_CallMethodObjArgs(manager.get(), TRIPGUARD_NAME("__exit__"), Py_None, Py_None,
                                          Py_None, nullptr));
  if (result) return result;
  cpython::restore_error(std::move(error));
  throw PythonError();
}

void DynamicDimensions::mark(PyObject* tensors) const {
  const Ref tensor = Ref::borrow(item_at(tensors, index_));
  PyObject* name = TRIPGUARD_NAME("_dynamo_propagated_dynamic_indices");
  PyObject* found = nullptr;
  if (cpython::optional_attribute(tensor.get(), name, &found) < 0) throw PythonError();
  const Ref known = Ref::steal(found);
  const Ref all = Ref::checked(known ? PyNumber_InPlaceOr(known.get(), dimensions_) : PySet_New(dimensions_));
  if (PyObject_SetAttr(tensor.get(), name, all.get()) < 0) throw PythonError();
}

}  // namespace tripguard
