// PyTorch's per-thread state, reached through the symbols that its libraries export.
#pragma once

#include <cstdint>

#include "base/torch_abi.h"

namespace tripguard::thread_state {

// How the thread changes the dispatch keys that a tensor is seen with.
struct KeyFilter {
  uint64_t added = 0;
  uint64_t kept = ~uint64_t{0};
  uint64_t kept_of_sets = ~uint64_t{0};
  [[nodiscard]] uint64_t apply(uint64_t keys) const { return (keys | added) & kept; }
  // For a set of keys that the program holds as a value, and so may branch on.
  [[nodiscard]] uint64_t apply_to_set(uint64_t keys) const { return (keys | added) & kept_of_sets; }
};

// Finds the symbols among the dependencies of a loaded library. Returns the first missing one, or null.
const char* connect(const char* library, const KeyConstants& constants);
bool connected();

// All of these do nothing, or give the default, until connect() has succeeded.
LocalKeys local_keys();
void set_local_keys(LocalKeys keys);
KeyFilter key_filter();
// True under a dispatch mode, a functorch transform, a tracer, or whatever else hears of each operator.
bool has_added_keys();
// Mirrors a thread-local flag that PyTorch does not export.
void set_modes_visible(bool visible);

// Turns `__torch_function__` off, and returns the state to restore.
int disable_torch_function();
void restore_torch_function(int prior);
int64_t function_mode_count();
bool has_profiler_callbacks();
bool is_grad_enabled();
void set_grad_enabled(bool enabled);
// True inside `vmap`, `grad` and the other transforms of `torch.func`.
bool has_functorch_layers();
bool has_saved_tensor_hooks();
bool is_jit_tracing();

}  // namespace tripguard::thread_state
