// What steps and guards have in common: each is a name and arguments, and equal ones are one object.
#pragma once

#include <string_view>
#include <vector>

#include "base/ref.h"
#include "base/shared.h"
#include "base/state.h"

namespace tripguard {

// A tuple of arguments. Each reader raises TypeError if the argument is absent or of another type.
class Arguments {
 public:
  explicit Arguments(PyObject* tuple) : tuple_(tuple) {}

  [[nodiscard]] size_t size() const { return static_cast<size_t>(PyTuple_GET_SIZE(tuple_)); }
  [[nodiscard]] PyObject* object(size_t index) const;
  [[nodiscard]] PyObject* of_type(size_t index, PyTypeObject* type) const;
  [[nodiscard]] PyObject* text(size_t index) const { return of_type(index, &PyUnicode_Type); }
  [[nodiscard]] PyObject* callable(size_t index) const;
  [[nodiscard]] Arguments tuple(size_t index) const { return Arguments(of_type(index, &PyTuple_Type)); }
  [[nodiscard]] bool flag(size_t index) const { return of_type(index, &PyBool_Type) == Py_True; }
  [[nodiscard]] int64_t integer(size_t index) const;
  [[nodiscard]] uint64_t bits(size_t index) const;

 private:
  PyObject* tuple_;
};

// A kind owns its arguments, so subclasses may keep borrowed pointers to them. Each has a declaration of the
// same name in `tripguard._engine`, which gives the arguments their names and types.
class Kind : public RefCounted {
 public:
  enum class Family : uint8_t { step, guard };
  struct Maker {
    Family family;
    std::string_view name;
    Kind* (*make)(Arguments);
  };

  ~Kind() override;

  [[nodiscard]] std::string_view name() const { return maker_->name; }
  [[nodiscard]] PyObject* arguments() const { return arguments_.get(); }

  // The one live instance with this name and these arguments. Raises ValueError for an unknown name.
  static Rc<const Kind> intern(Family family, std::string_view name, PyObject* arguments);
  static std::vector<std::string_view> names(Family family);

 private:
  const Maker* maker_ = nullptr;
  uint64_t hash_ = 0;
  Ref arguments_;
  InstanceCount<Counted::kinds> instance_count_;
};

template <typename T>
Kind* new_kind([[maybe_unused]] Arguments arguments) {
  if constexpr (std::is_constructible_v<T, Arguments>) {
    return new T(arguments);
  } else {
    return new T();
  }
}

template <typename T>
constexpr Kind::Maker maker(std::string_view name) noexcept {
  return {T::kFamily, name, new_kind<T>};
}

// A file makes its kinds known with `const Registration kKinds{maker<DictLength>("dict_length"), ...}`.
struct Registration {
  Registration(std::initializer_list<Kind::Maker> makers) noexcept;
};

}  // namespace tripguard
