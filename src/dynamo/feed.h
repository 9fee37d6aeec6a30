// Hands a graph the inputs that the check has already found.
//
// The compiled bytecode first calls its feed. That gives None unless this thread's last check was a pass of
// the feed's own entry: then the bytecode fetches the inputs from their sources, as it does on stock. So the
// code stays right when it runs unchecked, as it does straight after compiling.
#pragma once

#include <vector>

#include "base/cpython.h"
#include "base/native_type.h"
#include "dynamo/frame_cache.h"

namespace tripguard {

class Feed {
 public:
  static constexpr const char* kName = "tripguard._core.Feed";

  // What a feed shares with the inputs that it hands out.
  struct Shared final : RefCounted {
    std::vector<uint32_t>
        fetched;  // in rising order, the graph inputs that the bytecode still fetches and passes
    Ref notes;    // plain data about the graph, for whoever makes its plan
    uint64_t calls = 0;
    cpython::RepeatedLookup plan;
  };

  // `globals` is the address of the globals that the guards read.
  Feed(std::vector<uint32_t> fetched, uint64_t globals, Ref notes) : globals_(globals) {
    shared_->fetched = std::move(fetched);
    shared_->notes = std::move(notes);
  }

  // None, or an object to be called once with the graph and the fetched inputs. Before that, a call with no
  // argument gives a list of the inputs that it holds.
  Ref call(Call call);
  [[nodiscard]] static std::array<PyObject*, 0> references() { return {}; }

  // After `entry` has passed `check`: leaves its outputs for the bytecode that runs next.
  static void offer(const FrameEntry& entry, Check& check, bool is_direct);
  // Drops what was offered and not taken.
  static void withdraw();

 private:
  uint64_t id_ = next_serial();
  uint64_t globals_;
  Rc<Shared> shared_ = make<Shared>();
};

// The value of a Python function's free variable, borrowed, or null.
PyObject* free_variable(PyObject* function, PyObject* name);

}  // namespace tripguard
