// Hands a graph the inputs that the check has already found.
//
// The compiled bytecode first calls its feed. That gives None unless this thread's last check was a pass of
// the feed's own entry: then the bytecode fetches the inputs from their sources, as it does on stock. So the
// code stays right when it runs unchecked, as it does straight after compiling.
#pragma once

#include <vector>

#include "base/native_type.h"
#include "dynamo/frame_cache.h"

namespace tripguard {

class Feed {
 public:
  static constexpr const char* kName = "tripguard._core.Feed";

  // `fetched` lists, in rising order, the graph inputs that the bytecode still fetches and passes.
  // `globals` is the address of the globals that the guards read.
  Feed(std::vector<uint32_t> fetched, uint64_t globals)
      : globals_(globals), fetched_(std::make_shared<Slots>(std::move(fetched))) {}

  // None, or an object to be called once with the graph and the fetched inputs. Before that, a call with no
  // argument gives a list of the inputs that it holds.
  Ref call(Call call);
  [[nodiscard]] static std::array<PyObject*, 0> references() { return {}; }
  [[nodiscard]] uint64_t id() const { return id_; }

  // After `entry` has passed `check`: leaves its outputs for the bytecode that runs next.
  static void offer(const FrameEntry& entry, Check& check);
  // Drops what was offered and not taken.
  static void withdraw();

  using Slots = std::vector<uint32_t>;

 private:
  uint64_t id_ = next_serial();
  uint64_t globals_;
  std::shared_ptr<const Slots> fetched_;
};

// The value of a Python function's free variable, borrowed, or null.
PyObject* free_variable(PyObject* function, PyObject* name);

}  // namespace tripguard
