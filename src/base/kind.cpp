#include "base/kind.h"

#include <map>
#include <string>
#include <unordered_map>

#include "base/constants.h"
#include "base/cpython.h"

namespace tripguard {

struct KindTable {
  std::map<std::pair<Kind::Family, std::string_view>, Kind::Maker> makers;
  std::unordered_multimap<uint64_t, const Kind*> instances;
};

Registration::Registration(std::initializer_list<Kind::Maker> makers) noexcept {
  for (const Kind::Maker& maker : makers) {
    [[maybe_unused]] const bool is_new =
        state.kinds->makers.try_emplace({maker.family, maker.name}, maker).second;
    assert(is_new);
  }
}

PyObject* Arguments::object(size_t index) const {
  if (index >= size()) raise(PyExc_TypeError, "too few arguments");
  return PyTuple_GET_ITEM(tuple_, index);
}

PyObject* Arguments::of_type(size_t index, PyTypeObject* type) const {
  PyObject* value = object(index);
  if (Py_TYPE(value) == type) return value;
  PyErr_Format(PyExc_TypeError, "expected %s, not %s", type->tp_name, Py_TYPE(value)->tp_name);
  throw PythonError();
}

PyObject* Arguments::callable(size_t index) const {
  PyObject* value = object(index);
  if (PyCallable_Check(value) == 0) raise(PyExc_TypeError, "expected a callable");
  return value;
}

int64_t Arguments::integer(size_t index) const {
  const int64_t value = PyLong_AsLongLong(of_type(index, &PyLong_Type));
  if (PyErr_Occurred() != nullptr) throw PythonError();
  return value;
}

uint64_t Arguments::bits(size_t index) const {
  const uint64_t value = PyLong_AsUnsignedLongLong(of_type(index, &PyLong_Type));
  if (PyErr_Occurred() != nullptr) throw PythonError();
  return value;
}

Kind::~Kind() {
  auto& instances = state.kinds->instances;
  for (auto [it, end] = instances.equal_range(hash_); it != end; ++it) {
    if (it->second == this) {
      instances.erase(it);
      break;
    }
  }
}

std::vector<std::string_view> Kind::names(Family family) {
  std::vector<std::string_view> found;
  for (const auto& [key, maker] : state.kinds->makers) {
    if (maker.family == family) found.push_back(maker.name);
  }
  return found;
}

Rc<const Kind> Kind::intern(Family family, std::string_view name, PyObject* arguments) {
  const auto found = state.kinds->makers.find({family, name});
  if (found == state.kinds->makers.end())
    raise(PyExc_ValueError, ("unknown kind: " + std::string(name)).c_str());
  const Maker* chosen = &found->second;

  const cpython::CollectorPause pause;  // a collection could free the kinds that are being compared
  auto& instances = state.kinds->instances;
  const uint64_t hash = mix(address_of(chosen), interchange_hash(arguments));
  for (auto [it, end] = instances.equal_range(hash); it != end; ++it) {
    const Kind* known = it->second;
    if (known->maker_ == chosen && interchangeable(known->arguments(), arguments)) return Rc(known);
  }
  const Rc<Kind> kind(chosen->make(Arguments(arguments)));
  kind->maker_ = chosen;
  kind->hash_ = hash;
  kind->arguments_ = Ref::borrow(arguments);
  instances.emplace(hash, kind.get());
  return kind;
}

}  // namespace tripguard
