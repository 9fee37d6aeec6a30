#include "tensor/thread_state.h"

#include <dlfcn.h>

#include "base/state.h"

namespace tripguard::thread_state {
namespace {

constexpr const char* kLocalKeys = "_ZN3c104impl26raw_local_dispatch_key_setE";
constexpr int kAllDisabled = 2;

// For a thread-local variable, dlsym gives the calling thread's copy.
LocalKeys& keys_of(ThreadState& self) {
  if (self.dispatch_keys == nullptr)
    self.dispatch_keys = static_cast<LocalKeys*>(dlsym(state.torch.handle, kLocalKeys));
  return *self.dispatch_keys;
}

}  // namespace

const char* connect(const char* library, const KeyConstants& constants) {
  TorchSymbols found;
  found.handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (found.handle == nullptr) return library;
  const char* missing = nullptr;
  const auto find = [&]<typename T>(T& target, const char* name) {
    target = reinterpret_cast<T>(dlsym(found.handle, name));
    if (target == nullptr) missing = name;
  };
  const LocalKeys* keys = nullptr;
  find(keys, kLocalKeys);
  find(found.get_disabled_state, "_ZN2at4impl22PythonTorchFunctionTLS18get_disabled_stateEv");
  find(found.set_disabled_state,
       "_ZN2at4impl22PythonTorchFunctionTLS18set_disabled_stateENS0_26TorchFunctionDisabledStateE");
  find(found.stack_length, "_ZN2at4impl22PythonTorchFunctionTLS9stack_lenEv");
  find(found.has_callbacks, "_ZN2at12hasCallbacksEv");
  find(found.is_grad_enabled, "_ZN3c108GradMode10is_enabledEv");
  find(found.set_grad_enabled, "_ZN3c108GradMode11set_enabledEb");
  find(found.functorch_layers, "_ZN2at9functorch20getDynamicLayerStackEv");
  find(found.saved_tensor_hooks, "_ZN2at23SavedTensorDefaultHooks13get_tls_stateEv");
  find(found.bump_version, "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE");
  find(found.tracing_state, "_ZN5torch3jit6tracer15getTracingStateEv");
  if (missing != nullptr) return missing;
  found.defaults = constants;
  found.defaults.included ^= keys->included;
  found.defaults.excluded ^= keys->excluded;
  state.torch = found;
  return nullptr;
}

bool connected() { return state.torch.handle != nullptr; }

LocalKeys local_keys() { return connected() ? keys_of(this_thread()) : LocalKeys{}; }

void set_local_keys(LocalKeys keys) {
  if (connected()) keys_of(this_thread()) = keys;
}

KeyFilter key_filter() {
  if (!connected()) return {};
  ThreadState& self = this_thread();
  const LocalKeys keys = keys_of(self);
  const uint64_t hidden = self.modes_visible ? 0 : state.torch.defaults.python;
  const uint64_t removed = (keys.excluded ^ state.torch.defaults.excluded) | hidden;
  const uint64_t kept = state.torch.defaults.backends | ~removed;
  const uint64_t fake = self.modes_visible ? 0 : state.torch.defaults.fake;
  return {keys.included ^ state.torch.defaults.included, kept & ~fake, kept};
}

bool has_added_keys() { return (local_keys().included & ~state.torch.defaults.included) != 0; }

void set_modes_visible(bool visible) { this_thread().modes_visible = visible; }

int disable_torch_function() {
  const int prior = state.torch.get_disabled_state();
  state.torch.set_disabled_state(kAllDisabled);
  return prior;
}

void restore_torch_function(int prior) { state.torch.set_disabled_state(prior); }

int64_t function_mode_count() { return state.torch.stack_length(); }

bool has_profiler_callbacks() { return state.torch.has_callbacks(); }

bool is_grad_enabled() { return state.torch.is_grad_enabled(); }

void set_grad_enabled(bool enabled) { state.torch.set_grad_enabled(enabled); }

bool has_functorch_layers() {
  if (!connected()) return false;
  const void* const* begin_and_end = state.torch.functorch_layers();
  return begin_and_end[0] != begin_and_end[1];
}

bool has_saved_tensor_hooks() { return connected() && !state.torch.saved_tensor_hooks()->empty(); }

bool is_jit_tracing() { return connected() && *state.torch.tracing_state() != nullptr; }

}  // namespace tripguard::thread_state
