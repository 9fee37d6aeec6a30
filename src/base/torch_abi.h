// What the engine is told at run time about the PyTorch in this process. `src/tensor` puts it to use.
#pragma once

#include <Python.h>

#include <array>
#include <cstdint>
#include <deque>
#include <optional>

namespace tripguard {

// Byte offsets. The Python side proposes them, and proves them on probe tensors before they are used.
struct TensorLayout {
  size_t impl;  // in the Python object
  // In TensorImpl:
  size_t storage;
  size_t autograd;
  size_t python_object;
  size_t rank;  // followed by five sizes and five strides, or by a pointer to more
  size_t storage_offset;
  size_t traits;  // dtype, device and flags
  size_t keys;
  uint64_t custom_traits;  // the flags that say that sizes, strides or the device are computed
  // In AutogradMeta:
  size_t grad;
  size_t grad_fn;
  size_t autograd_flags;  // requires_grad, retains_grad and is_view, a byte each
  // In StorageImpl:
  size_t data;
  uint64_t undefined;  // the address of the TensorImpl that stands for no tensor
};

// What the engine knows of the PyTorch in this process. All null if there is none.
struct TensorRuntime {
  PyTypeObject* base = nullptr;
  std::optional<TensorLayout> layout;
  // Reads one property through the public API: read(tensor, name, *arguments).
  PyObject* read = nullptr;
};

// The thread's included and excluded dispatch keys as PyTorch stores them: each XOR its default.
struct LocalKeys {
  uint64_t included = 0;
  uint64_t excluded = 0;
  bool operator==(const LocalKeys&) const = default;
};

struct KeyConstants {
  uint64_t included;  // the calling thread's, now
  uint64_t excluded;
  uint64_t backends;  // the bits that exclusion leaves alone
  uint64_t python;    // the bits that are hidden unless a dispatch mode is visible
  uint64_t fake;      // the same, but only in a tensor's own keys
};

// Functions that PyTorch's libraries export. Until those are found, each gives the default or is null.
struct TorchSymbols {
  void* handle = nullptr;
  int (*get_disabled_state)() = [] { return 0; };
  void (*set_disabled_state)(int) = [](int /*state*/) {};
  int64_t (*stack_length)() = [] { return int64_t{0}; };
  bool (*has_callbacks)() = [] { return false; };
  bool (*is_grad_enabled)() = [] { return false; };
  void (*set_grad_enabled)(bool) = [](bool /*enabled*/) {};
  void (*bump_version)(const void* tensor) = nullptr;
  // These give references: to a struct that starts with a stack, to a std::vector and to a std::shared_ptr.
  const std::deque<std::array<void*, 4>>* (*saved_tensor_hooks)() = nullptr;
  const void* const* (*functorch_layers)() = nullptr;
  const void* const* (*tracing_state)() = nullptr;
  KeyConstants defaults{};
};

}  // namespace tripguard
