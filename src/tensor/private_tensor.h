// A tensor of one number that the engine has made, and may use again for as long as no one else can see it.
#pragma once

#include <array>
#include <cstdint>

#include "base/ref.h"

namespace tripguard {

class PrivateTensor {
 public:
  // `made` is new, holds eight bytes in the host's memory, and has no other owner.
  explicit PrivateTensor(Ref made) : tensor_(std::move(made)), as_made_(read_state()) {}

  [[nodiscard]] PyObject* get() const { return tensor_.get(); }
  // Whether it is just as it was made, with no other owner, view or weak reference. Always false if tensors
  // cannot be read in place.
  [[nodiscard]] bool is_still_private() const;

 private:
  // The words of its TensorImpl and of its storage, which include their reference counts, and its value.
  using State = std::array<uint64_t, 32>;
  [[nodiscard]] State read_state() const;

  Ref tensor_;
  State as_made_;
};

}  // namespace tripguard
