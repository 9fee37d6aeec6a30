// A guard that has told an entry apart from the others, with the way to its value.
#pragma once

#include <array>
#include <vector>

#include "guard/tree.h"

namespace tripguard {

// Steps from the scope, with the guards on the values in between. Those run too, so that no step meets an
// object that the tree would not have let it meet.
struct Route final : Shared {
  struct Hop {
    Rc<const Step> step;
    std::vector<Rc<const Guard>> guards;
    bool operator==(const Hop&) const = default;
  };
  std::vector<Hop> hops;
};

// A tensor's first sizes, or -1 for one that is not known. Most entries differ in one of these.
using LeadingSizes = std::array<int64_t, 4>;
inline constexpr LeadingSizes kUnknownSizes = {-1, -1, -1, -1};

struct Hint {
  // The failure must be that of a step or a guard.
  Hint(const Tree& tree, const Failure& failure);

  Rc<const Route> route;
  Rc<const Guard> guard;               // null if the last step failed
  LeadingSizes sizes = kUnknownSizes;  // what the guard requires
};

// Tests hints for one call. Entries that differ in one value share their route, and it is followed once.
class Screen {
 public:
  explicit Screen(Scope& scope) : scope_(scope) {}
  bool rules_out(const Hint& hint) { return (route_ == hint.route && sizes_clash(hint)) || evaluate(hint); }

 private:
  [[nodiscard]] bool sizes_clash(const Hint& hint) const {
    for (size_t i = 0; i < sizes_.size(); ++i) {
      if (sizes_[i] != hint.sizes[i] && sizes_[i] >= 0 && hint.sizes[i] >= 0) return true;
    }
    return false;
  }
  bool evaluate(const Hint& hint);

  LeadingSizes sizes_ = kUnknownSizes;  // of `value_`
  Scope& scope_;
  Rc<const Route> route_;
  Ref value_;
};

}  // namespace tripguard
