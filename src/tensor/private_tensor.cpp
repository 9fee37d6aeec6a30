#include "tensor/private_tensor.h"

#include <cstring>

#include "tensor/tensor.h"

namespace tripguard {

PrivateTensor::State PrivateTensor::read_state() const {
  State words{};
  const TensorView view(tensor_.get());
  const std::optional<TensorLayout>& layout = state.tensors.layout;
  if (!layout || !view.is_plain() || view.storage() == nullptr) return words;
  const size_t impl_size = layout->keys + sizeof(uint64_t);
  const size_t storage_size = layout->data + sizeof(uint64_t);
  if (impl_size + storage_size > sizeof words - sizeof(uint64_t)) return words;
  std::memcpy(words.data(), view.impl(), impl_size);
  std::memcpy(&words.at(impl_size / sizeof(uint64_t)), view.storage(), storage_size);
  const void* data = *reinterpret_cast<const void* const*>(view.storage() + layout->data);
  words.back() = data == nullptr ? 0 : read_word(data);
  return words;
}

bool PrivateTensor::is_still_private() const {
  PyObject* object = tensor_.get();
  if (as_made_.front() == 0 || Py_REFCNT(object) != 1 || cpython::has_weak_references(object)) return false;
  PyObject* const* attributes = _PyObject_GetDictPtr(object);
  const bool has_attributes =
      attributes != nullptr && *attributes != nullptr && PyDict_GET_SIZE(*attributes) != 0;
  return !has_attributes && read_state() == as_made_;
}

}  // namespace tripguard
