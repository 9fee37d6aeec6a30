// Reads a tensor's metadata in place, without linking to PyTorch.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "base/ref.h"
#include "watch/evidence.h"

namespace tripguard {

inline bool is_tensor(PyObject* object) {
  return state.tensors.base != nullptr && PyObject_TypeCheck(object, state.tensors.base) != 0;
}

// Null if the read raises.
Ref read_publicly(PyObject* tensor, PyObject* property, PyObject* argument = nullptr);

class TensorView {
 public:
  static constexpr int64_t kInlineRank = 5;

  // False for an object that is no tensor, and when there is no proven layout.
  explicit TensorView(PyObject* object)
      : object_(object),
        impl_(state.tensors.layout && is_tensor(object) ? pointer(object, layout().impl) : nullptr) {}
  explicit operator bool() const { return impl_ != nullptr; }

  // Whether the sizes, strides, offset and device below are the real ones.
  [[nodiscard]] bool is_plain() const { return impl_ != nullptr && (traits() & layout().custom_traits) == 0; }

  [[nodiscard]] int64_t rank() const { return *integers(layout().rank); }
  [[nodiscard]] const int64_t* sizes() const {
    const size_t place = layout().rank + sizeof(int64_t);
    return rank() <= kInlineRank ? integers(place) : reinterpret_cast<const int64_t*>(pointer(impl_, place));
  }
  [[nodiscard]] const int64_t* strides() const { return sizes() + std::max(rank(), kInlineRank); }
  [[nodiscard]] const int64_t* storage_offset() const { return integers(layout().storage_offset); }
  [[nodiscard]] uint64_t keys() const { return read_word(impl_ + layout().keys); }
  [[nodiscard]] uint16_t dtype() const { return static_cast<uint16_t>(traits()); }
  [[nodiscard]] int device_index() const { return static_cast<int8_t>(traits() >> 24U); }
  [[nodiscard]] const char* impl() const { return impl_; }
  [[nodiscard]] const char* storage() const { return pointer(impl_, layout().storage); }
  [[nodiscard]] int64_t element_count() const { return storage_offset()[1]; }
  // These two need a storage.
  [[nodiscard]] uint64_t storage_data() const { return read_word(storage() + layout().data); }
  // Whether asking for the data raises, warns or copies it. The caller must have proved this on probes.
  [[nodiscard]] bool has_guarded_data() const {
    constexpr size_t kFlagsWord = 56;  // in StorageImpl: three other flags, then those for the data
    return (read_word(storage() + kFlagsWord) & 0x00FF'FFFF'FF00'0000U) != 0;
  }
  // Empty for a view that takes the answer from its base.
  [[nodiscard]] std::optional<bool> requires_grad() const;
  // Borrowed. None if there is no gradient, and null if it has no Python object yet.
  [[nodiscard]] PyObject* grad() const;

  // The tensor must not be an inference tensor, which has no version counter.
  void bump_version() const { state.torch.bump_version(static_cast<const void*>(&impl_)); }

  // Each of these notes what the matching reader depends on. observe() comes first, and gives the
  // level that the others take.
  uint32_t observe(Seen seen, Evidence& evidence) const;
  void observe_plainness(uint32_t level, Evidence& evidence) const;
  // `fixed_sizes` and `fixed_strides` have a bit for each dimension that is relied on.
  void observe_metadata(uint32_t level, unsigned fixed_sizes, unsigned fixed_strides,
                        Evidence& evidence) const;
  void observe_requires_grad(uint32_t level, Evidence& evidence) const;
  void observe_storage(uint32_t level, Evidence& evidence) const;
  void observe_data(uint32_t level, Evidence& evidence) const;
  // The storage, offset, dtype, sizes and strides, in as few facts as can be. It needs no observe().
  void observe_place(Seen seen, Evidence& evidence) const;
  std::optional<Seen> observe_grad(uint32_t level, Evidence& evidence) const;

 private:
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): every caller has a true view
  static const TensorLayout& layout() { return *state.tensors.layout; }
  static const char* pointer(const void* base, size_t offset) {
    return *reinterpret_cast<const char* const*>(static_cast<const char*>(base) + offset);
  }
  [[nodiscard]] const int64_t* integers(size_t offset) const {
    return reinterpret_cast<const int64_t*>(impl_ + offset);
  }
  [[nodiscard]] uint64_t traits() const { return read_word(impl_ + layout().traits); }
  // The block of a Pattern ends with the keys, and reaches back past the rank.
  [[nodiscard]] const char* block() const {
    return impl_ + layout().keys - ((Pattern::kWords - 1) * sizeof(uint64_t));
  }
  void fix(Pattern& pattern, const void* word) const;
  [[nodiscard]] const char* autograd() const { return pointer(impl_, layout().autograd); }

  PyObject* object_;
  const char* impl_;
};

inline std::optional<bool> TensorView::requires_grad() const {
  const char* meta = autograd();
  if (meta == nullptr) return false;
  const char* flags = meta + layout().autograd_flags;
  if (flags[0] != 0 || pointer(meta, layout().grad_fn) != nullptr) return true;
  return flags[2] != 0 ? std::nullopt : std::optional(false);
}

}  // namespace tripguard
