// Has a checkpoint recompute with the entries that its forward pass ran.
//
// A more general entry may be compiled in between. It fits the same call, but saves other tensors for the
// backward pass, and the checkpoint cannot match those with the ones that it dropped.
#pragma once

#include <optional>
#include <vector>

#include "base/in_progress.h"
#include "dynamo/frame_cache.h"

namespace tripguard {

// What served each frame of a forward pass, in order.
struct EntryLog final : RefCounted {
  struct Run {
    uint64_t frame_code;
    Rc<FrameEntry> entry;  // null if the frame ran eagerly
  };
  std::vector<Run> runs;
};

// While it lives, it writes a log or replays one.
class CheckpointPass : NonMovable {
 public:
  CheckpointPass(Rc<EntryLog> log, bool is_replay) : log_(std::move(log)), is_replay_(is_replay) {}

  // What should serve the next frame of this code. Empty if nothing is being replayed for it.
  static std::optional<Rc<FrameEntry>> expected(uint64_t frame_code);
  // A frame is about to run this entry, or eagerly if that is null.
  static void note_run(uint64_t frame_code, FrameEntry* entry);

 private:
  [[nodiscard]] std::optional<size_t> next_run_of(uint64_t frame_code) const;

  Rc<EntryLog> log_;
  bool is_replay_;
  size_t replayed_ = 0;
  InProgress<CheckpointPass*> in_progress_{this};
};

}  // namespace tripguard
