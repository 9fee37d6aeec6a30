#include "capture/operators.h"

#include <dlfcn.h>

#include <array>
#include <memory>

#include "base/state.h"

namespace tripguard::operators {
namespace {

// An at::RecordFunction, as far as it is read here.
struct Record {
  std::array<char, 96> callbacks;
  uint8_t scope;
  bool needs_arguments;
  mutable bool needs_results;  // PyTorch looks at this after it has called `starts`
  bool needs_ids;
  std::array<char, 108> rest;
  const Value* arguments;
  size_t argument_count;
  std::array<char, 56> keywords;
  const Value* results;
  const Value* results_end;
};

// An at::RecordFunctionCallback. Of its scopes, the first is that of operators.
struct Context {};
struct Callback {
  std::unique_ptr<Context> (*starts)(const Record&);
  void (*returns)(const Record&, Context*);
  double sampling = 1.0;
  std::array<bool, 10> scopes{true};
  bool needs_arguments = true;
  bool needs_results = false;
  bool needs_ids = false;
};

// This is no part of `state`, since it is read without the GIL.
struct Connection {
  uint64_t (*add_callback)(Callback);
  uint64_t (*add_for_thread)(Callback);
  void (*remove_callback)(uint64_t);
  const char* (*name_of)(const Record*);
  size_t (*count_arguments)(const Record*);
  // Null in a build without CUDA.
  int (*current_stream)(int32_t device, void** stream);
  // The parameters after `number` differ among CUDA's versions, and may all be null.
  int (*capture_info)(void* stream, int* status, uint64_t* number, void*, void*, void*, void*);

  Listener listener;
  uint64_t handle;
  size_t right_probes;
  size_t wrong_probes;
};
constinit Connection connection{};

template <typename T>
bool find(T& target, const char* name, void* library = state.torch.handle) {
  target = reinterpret_cast<T>(dlsym(library, name));
  return target != nullptr;
}

// PyTorch catches what a callback throws.
std::unique_ptr<Context> starts(const Record& record) {
  const std::span arguments(record.arguments, record.argument_count);
  if (connection.listener.starts(&record, connection.name_of(&record), arguments))
    record.needs_results = true;
  return nullptr;
}

void returns(const Record& record, Context* /*context*/) {
  if (record.results == record.results_end) return;
  connection.listener.returns(&record, connection.name_of(&record), {record.results, record.results_end});
}

}  // namespace

const char* connect() {
  if (state.torch.handle == nullptr) return "its thread state";
  const char* missing = nullptr;
  const auto need = [&](auto& target, const char* name) {
    if (!find(target, name)) missing = name;
  };
  need(connection.add_callback, "_ZN2at17addGlobalCallbackENS_22RecordFunctionCallbackE");
  need(connection.add_for_thread, "_ZN2at22addThreadLocalCallbackENS_22RecordFunctionCallbackE");
  need(connection.remove_callback, "_ZN2at14removeCallbackEm");
  need(connection.name_of, "_ZNK2at14RecordFunction4nameEv");
  need(connection.count_arguments, "_ZNK2at14RecordFunction10num_inputsEv");
  find(connection.current_stream, "aoti_torch_get_current_cuda_stream");
  // In the order in which PyTorch's own calls are bound: a preloaded runtime comes first.
  for (void* library : {RTLD_DEFAULT, state.torch.handle}) {
    if (find(connection.capture_info, "cudaStreamGetCaptureInfo", library)) break;
  }
  return missing;
}

// It follows no pointer, and writes only where all is as expected. Each operator of the probe has one result.
bool has_known_layout(void (*call)(void*), void* argument) {
  connection.right_probes = connection.wrong_probes = 0;
  const auto starts = [](const Record& record) {
    const bool is_right = record.argument_count == connection.count_arguments(&record) && record.scope == 0 &&
                          record.needs_arguments && !record.needs_results && !record.needs_ids;
    if (is_right) record.needs_results = true;
    ++(is_right ? connection.right_probes : connection.wrong_probes);
    return std::unique_ptr<Context>();
  };
  const auto returns = [](const Record& record, Context* /*context*/) {
    ++(record.results_end - record.results == 1 ? connection.right_probes : connection.wrong_probes);
  };
  const uint64_t handle = connection.add_for_thread({starts, returns});
  call(argument);
  connection.remove_callback(handle);
  return connection.right_probes != 0 && connection.wrong_probes == 0;
}

void listen(Listener listener) {
  connection.listener = listener;
  connection.handle = connection.add_callback({starts, returns});
}

void stop_listening() { connection.remove_callback(connection.handle); }

std::optional<uint64_t> current_capture() {
  constexpr int32_t kCurrentDevice = -1;
  constexpr int kActive = 1;
  if (connection.current_stream == nullptr || connection.capture_info == nullptr) return std::nullopt;
  void* stream = nullptr;
  // The default stream cannot be captured, and to ask about it can be an error during a capture.
  if (connection.current_stream(kCurrentDevice, &stream) != 0 || stream == nullptr) return std::nullopt;
  int status = 0;
  uint64_t number = 0;
  const int error = connection.capture_info(stream, &status, &number, nullptr, nullptr, nullptr, nullptr);
  return error == 0 && status == kActive ? std::optional(number) : std::nullopt;
}

}  // namespace tripguard::operators
