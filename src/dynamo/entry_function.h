// The function through which a direct call runs an entry's code.
#pragma once

#include "base/native_type.h"
#include "dynamo/frame_cache.h"

namespace tripguard {

// A function like the user's, with the entry's code. Making one is slow, so the entry keeps it between calls:
// emptied, since it must not keep the user's closure or globals alive.
class EntryFunction : NonMovable {
 public:
  // `self` is the object that `original` is bound to, or null.
  EntryFunction(Rc<FrameEntry> entry, PyObject* original, PyObject* self);
  ~EntryFunction();

  [[nodiscard]] PyObject* callable() const { return method_ ? method_.get() : function_.get(); }

 private:
  Rc<FrameEntry> entry_;
  Ref function_;
  Ref method_;
};

}  // namespace tripguard
