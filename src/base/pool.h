// Buffers that are reused, so that a check allocates nothing.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "base/ref.h"
#include "base/shared.h"
#include "base/state.h"

namespace tripguard {

// Hands out a T that has been used before if there is one. T::clear() may run Python.
template <typename T>
class Pool {
 public:
  struct Return {
    void operator()(T* item) const {
      constexpr size_t kSpares = 16;
      item->clear();
      auto& spares = std::get<Lazy<Pool>>(state.pools)->spares_;
      std::unique_ptr<T> owned(item);
      if (spares.size() < kSpares) spares.push_back(std::move(owned));
    }
  };
  using Lease = std::unique_ptr<T, Return>;

  static Lease lease() {
    assert(PyGILState_Check() != 0);
    auto& spares = std::get<Lazy<Pool>>(state.pools)->spares_;
    if (spares.empty()) return Lease(new T());
    Lease item(spares.back().release());
    spares.pop_back();
    return item;
  }

 private:
  std::vector<std::unique_ptr<T>> spares_;
};

// A list of owned references.
class OwnedRefs : NonMovable {
 public:
  OwnedRefs() = default;
  ~OwnedRefs() { clear(); }

  void add(Ref object) { objects_.push_back(object.release()); }
  void add_all(std::span<PyObject* const> objects) {
    objects_.insert(objects_.end(), objects.begin(), objects.end());
    for (PyObject* object : objects) Py_INCREF(object);
  }
  void clear() {
    for (PyObject* object : objects_) Py_DECREF(object);
    objects_.clear();
  }
  [[nodiscard]] std::span<PyObject* const> objects() const { return objects_; }

 private:
  std::vector<PyObject*> objects_;
};

// Has given a check's outputs something that it wants to use again.
class Lender : public RefCounted {
 public:
  // The outputs no longer hold it.
  virtual void take_back() = 0;
};

// The outputs of a passing check.
struct Outputs {
  std::vector<PyObject*> values;  // all kept alive by `owned`
  OwnedRefs owned;
  Rc<Lender> lender;
  void clear() {
    values.clear();
    owned.clear();
    if (lender) std::exchange(lender, {})->take_back();
  }
};

}  // namespace tripguard
