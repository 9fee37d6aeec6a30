// Hears of each operator that PyTorch dispatches, through the callbacks that its profiler uses.
//
// Unlike a dispatch mode, those leave alone which kernels run and what Dynamo does. They are called in any
// thread, mostly without the GIL.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace tripguard::operators {

// A c10::IValue.
struct Value {
  const char* payload;
  uint32_t tag;
};

// Calls `visit` with the TensorImpl of each tensor among the values, and in their lists.
template <typename Visit>
void each_tensor(std::span<const Value> values, const Visit& visit) {
  constexpr uint32_t kTensor = 1;
  constexpr uint32_t kList = 14;
  constexpr size_t kItems = 16;  // the std::vector in a list
  for (const Value& value : values) {
    if (value.tag == kTensor) visit(value.payload);
    if (value.tag != kList) continue;
    const auto* ends = reinterpret_cast<const Value* const*>(value.payload + kItems);
    each_tensor({ends[0], ends[1]}, visit);
  }
}

// `call` tells apart the calls that are in progress.
struct Listener {
  // It says whether `returns` is to be called. PyTorch takes longer to collect results than arguments.
  bool (*starts)(const void* call, std::string_view name, std::span<const Value> arguments);
  void (*returns)(const void* call, std::string_view name, std::span<const Value> results);
};

// Finds PyTorch's functions. Gives the name of one that is missing, or null.
const char* connect();
// Whether the arguments of a call lie where they are expected. `call` must dispatch some operators.
bool has_known_layout(void (*call)(void*), void* argument);

void listen(Listener listener);
void stop_listening();

// The number of the capture that this thread's current stream is part of, if there is one.
std::optional<uint64_t> current_capture();

}  // namespace tripguard::operators
