#include "base/shared.h"

namespace tripguard {

// Out of line, to keep every inlined release short.
void RefCounted::destroy() const { delete this; }

}  // namespace tripguard
