#include "tensor/tensor.h"

namespace tripguard {

Ref read_publicly(PyObject* tensor, PyObject* property, PyObject* argument) {
  if (!is_tensor(tensor)) return {};
  return attempt(PyObject_CallFunctionObjArgs(state.tensors.read, tensor, property, argument, nullptr));
}

PyObject* TensorView::grad() const {
  const char* gradient = autograd() == nullptr ? nullptr : pointer(autograd(), layout().grad);
  if (gradient == nullptr || address_of(gradient) == layout().undefined) return Py_None;
  // While C++ holds a tensor, the tensor holds its Python object.
  return *reinterpret_cast<PyObject* const*>(gradient + layout().python_object);
}

uint32_t TensorView::observe(Seen seen, Evidence& evidence) const {
  const uint32_t body = evidence.typed(seen).body;
  evidence.poll(reinterpret_cast<const char*>(object_) + layout().impl, body, Cause::tensor);
  return body + 1;
}

void TensorView::observe_plainness(uint32_t level, Evidence& evidence) const {
  evidence.poll(impl_ + layout().traits, level, Cause::tensor);
  evidence.poll(impl_ + layout().rank, level, Cause::tensor);
}

void TensorView::fix(Pattern& pattern, const void* word) const {
  const auto index = static_cast<size_t>(static_cast<const char*>(word) - block()) / sizeof(uint64_t);
  pattern.mask.at(index) = ~uint64_t{0};
  pattern.value.at(index) = read_word(word);
}

void TensorView::observe_metadata(uint32_t level, unsigned fixed_sizes, unsigned fixed_strides,
                                  Evidence& evidence) const {
  Pattern pattern;
  fix(pattern, impl_ + layout().rank);
  fix(pattern, impl_ + layout().traits);
  fix(pattern, impl_ + layout().keys);
  for (unsigned dimension = 0; dimension < rank(); ++dimension) {
    if (((fixed_sizes >> dimension) & 1U) != 0) fix(pattern, sizes() + dimension);
    if (((fixed_strides >> dimension) & 1U) != 0) fix(pattern, strides() + dimension);
  }
  evidence.poll(block(), pattern, level);
}

void TensorView::observe_place(Seen seen, Evidence& evidence) const {
  // An anchored tensor stays a tensor, whatever is assigned to its `__class__`.
  const uint32_t body = seen.anchored ? seen.level : evidence.typed(seen).body;
  evidence.poll(reinterpret_cast<const char*>(object_) + layout().impl, body, Cause::tensor);
  observe_storage(body + 1, evidence);
  Pattern pattern;
  fix(pattern, impl_ + layout().rank);
  fix(pattern, impl_ + layout().traits);
  fix(pattern, storage_offset());
  for (unsigned dimension = 0; dimension < rank(); ++dimension) {
    fix(pattern, sizes() + dimension);
    fix(pattern, strides() + dimension);
  }
  evidence.poll(block(), pattern, body + 1);
}

void TensorView::observe_requires_grad(uint32_t level, Evidence& evidence) const {
  evidence.poll(impl_ + layout().autograd, level, Cause::tensor);
  const char* meta = autograd();
  if (meta == nullptr) return;
  evidence.poll(meta + layout().autograd_flags, level + 1, Cause::tensor);
  if (meta[layout().autograd_flags] == 0) evidence.poll(meta + layout().grad_fn, level + 1, Cause::tensor);
}

void TensorView::observe_storage(uint32_t level, Evidence& evidence) const {
  evidence.poll(impl_ + layout().storage, level, Cause::tensor);
}

void TensorView::observe_data(uint32_t level, Evidence& evidence) const {
  observe_plainness(level, evidence);
  observe_storage(level, evidence);
  // The word after the offset is the number of elements: an empty tensor has no data.
  evidence.poll(storage_offset(), level, Cause::tensor);
  evidence.poll(storage_offset() + 1, level, Cause::tensor);
  if (storage() != nullptr) evidence.poll(storage() + layout().data, level + 1, Cause::tensor);
}

std::optional<Seen> TensorView::observe_grad(uint32_t level, Evidence& evidence) const {
  PyObject* gradient = grad();
  if (gradient == nullptr) return std::nullopt;
  evidence.poll(impl_ + layout().autograd, level, Cause::tensor);
  if (autograd() != nullptr) evidence.poll(autograd() + layout().grad, level + 1, Cause::tensor);
  if (gradient == Py_None) return Seen{Py_None};
  const char* slot = pointer(autograd(), layout().grad) + layout().python_object;
  return evidence.follow(reinterpret_cast<PyObject* const*>(slot), level + 2, Cause::tensor);
}

}  // namespace tripguard
