// What the plans share: lists of values, and the settings that hold while a graph runs.
#pragma once

#include <span>

#include "base/record.h"
#include "dynamo/host.h"
#include "tensor/thread_state.h"

namespace tripguard {

Ref list_of(std::span<PyObject* const> values);
Ref tuple_of(std::span<PyObject* const> values);
// A graph's result as a list, which it may be already.
Ref as_list(Ref result);
// Borrowed. Raises IndexError past the end.
PyObject* item_at(PyObject* list, int64_t index);
void replace_item(PyObject* list, int64_t index, Ref value);

inline Ref attribute_of(PyObject* object, PyObject* name) {
  return Ref::checked(PyObject_GetAttr(object, name));
}

// The result of `describe(object)`, which is asked for once and kept in the object's `__dict__`. Borrowed.
PyObject* described(PyObject* object, PyObject* describe);

inline Ref call_method(PyObject* object, PyObject* name) {
  return Ref::checked(PyObject_CallMethodNoArgs(object, name));
}

// Calls `graph(inputs)`, and throws if that raises. Unless `context` is null, that happens inside
// `with context():`, which must be one that lets exceptions through.
Ref call_boxed(PyObject* graph, PyObject* inputs, PyObject* context);

// Sets the grad mode, and puts it back at the end of the scope if that was a change.
class GradMode : NonMovable {
 public:
  explicit GradMode(bool enabled) : enabled_(enabled) {
    if (prior_ != enabled_) thread_state::set_grad_enabled(enabled_);
  }
  ~GradMode() {
    if (prior_ != enabled_) thread_state::set_grad_enabled(prior_);
  }

 private:
  bool enabled_;
  bool prior_ = thread_state::is_grad_enabled();
};

// The dimensions of one result that are symbolic. They are noted on the tensor, so that a graph which takes
// it later treats them as dynamic too.
class DynamicDimensions {
 public:
  explicit DynamicDimensions(Record record)
      : index_(record.integer("position")), dimensions_(record.required("dimensions")) {}
  void mark(PyObject* tensors) const;

 private:
  int64_t index_;
  PyObject* dimensions_;
};

}  // namespace tripguard
