#include "dynamo/replay.h"

namespace tripguard {

std::optional<size_t> CheckpointPass::next_run_of(uint64_t frame_code) const {
  for (size_t i = replayed_; i < log_->runs.size(); ++i) {
    if (log_->runs[i].frame_code == frame_code) return i;
  }
  return std::nullopt;
}

std::optional<Rc<FrameEntry>> CheckpointPass::expected(uint64_t frame_code) {
  const auto replay =
      InProgress<CheckpointPass*>::innermost([](CheckpointPass* it) { return it->is_replay_; });
  const std::optional<size_t> next = replay ? (*replay)->next_run_of(frame_code) : std::nullopt;
  return next ? std::optional((*replay)->log_->runs[*next].entry) : std::nullopt;
}

// Checkpoints nest. A run is part of each forward pass around it, up to the innermost replay.
void CheckpointPass::note_run(uint64_t frame_code, FrameEntry* entry) {
  InProgress<CheckpointPass*>::innermost([&](CheckpointPass* pass) {
    if (!pass->is_replay_) {
      pass->log_->runs.push_back({frame_code, Rc(entry)});
    } else if (const auto next = pass->next_run_of(frame_code)) {
      pass->replayed_ = *next + 1;
    }
    return pass->is_replay_;
  });
}

}  // namespace tripguard
