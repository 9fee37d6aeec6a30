#include "cache/memo.h"

#include "cache/parameters.h"

namespace tripguard {
namespace {

// `parameters` are in the order of the frame of `code`. The first is left out.
Ref call_with(PyObject* callable, const PyCodeObject& code, std::span<PyObject* const> parameters) {
  const auto positional = static_cast<size_t>(code.co_argcount);
  if (parameters.size() == positional) {
    return Ref::steal(PyObject_Vectorcall(callable, parameters.data() + 1, positional - 1, nullptr));
  }
  const size_t named = positional + static_cast<size_t>(code.co_kwonlyargcount);
  std::vector<PyObject*> arguments(parameters.begin() + 1, parameters.begin() + code.co_argcount);
  if ((code.co_flags & CO_VARARGS) != 0) {
    PyObject** rest = PySequence_Fast_ITEMS(parameters[named]);
    arguments.insert(arguments.end(), rest, rest + PyTuple_GET_SIZE(parameters[named]));
  }
  const Ref keywords = Ref::checked(PyDict_New());
  for (size_t i = positional; i < named; ++i) {
    if (PyDict_SetItem(keywords.get(), PyTuple_GET_ITEM(code.co_localsplusnames, i), parameters[i]) < 0) {
      throw PythonError();
    }
  }
  if ((code.co_flags & CO_VARKEYWORDS) != 0 && PyDict_Update(keywords.get(), parameters.back()) < 0) {
    throw PythonError();
  }
  return Ref::steal(PyObject_VectorcallDict(callable, arguments.data(), arguments.size(), keywords.get()));
}

}  // namespace

Ref Memo::find(Scope& scope) const {
  Check check(scope);
  const Rc<Entry> entry = cache->find(check);
  count(check);
  if (!entry) return {};
  cache->promote(*entry);
  const Ref key = Ref::checked(PyLong_FromVoidPtr(entry.get()));
  return attempt(Py_XNewRef(PyDict_GetItemWithError(values.get(), key.get())));
}

Ref MemoLookup::call(Call call) const {
  const auto arguments = call.positional();
  if (arguments.size() != 2 || !PyDict_Check(arguments[0])) {
    raise(PyExc_TypeError, "the locals must be a dict");
  }
  Scope scope(arguments[0]);
  const Ref value = memo.find(scope);
  return value ? value : Ref::borrow(arguments[1]);
}

Ref MemoCall::call(Call call) const {
  const Ref held = Ref::borrow(PyFunction_GET_CODE(function.get()));
  auto* code = reinterpret_cast<PyCodeObject*>(held.get());
  const auto parameters = Pool<Parameters>::lease();
  Ref found;
  if (code->co_argcount > 0 && parameters->bind(function.get(), Py_None, call)) {
    Scope scope(function.get(), code, parameters->values());
    found = memo.find(scope);
  }
  return found ? call_with(found.get(), *code, parameters->values()) : call.forward(miss.get());
}

}  // namespace tripguard
