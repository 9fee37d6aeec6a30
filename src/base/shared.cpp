#include "base/shared.h"

namespace tripguard {

// Out of line, to keep every inlined release short.
void Shared::destroy() const { delete this; }

}  // namespace tripguard
