// A guard that has told an entry apart from the others, with the way to its value.
#pragma once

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

struct Hint {
  // The failure must be that of a step or a guard.
  Hint(const Tree& tree, const Failure& failure);

  Rc<const Route> route;
  Rc<const Guard> guard;  // null if the last step failed
};

// What is left of a hint that has a sign. It is small, so that a cache can keep one for each entry in one
// array.
struct Tell {
  Rc<const Route> route;
  Sign sign;
};

// Tests hints for one call. Entries that differ in one value share their route, and it is followed once.
class Screen {
 public:
  explicit Screen(Scope& scope) : scope_(scope) {}
  bool rules_out(const Hint& hint);

  // Reads this call's sign, of the kind that `tell` has. Python may run.
  void read(const Tell& tell);
  // Runs no Python, and knows only tells of the kind that was read last.
  [[nodiscard]] bool rules_out(const Tell& tell) const {
    return tell.route == read_.route && tell.sign.read == read_.sign.read &&
           tell.sign.number != read_.sign.number;
  }

 private:
  void follow(const Rc<const Route>& route);

  Scope& scope_;
  Rc<const Route> route_;
  Ref value_;
  Tell read_;
};

}  // namespace tripguard
