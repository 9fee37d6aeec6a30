#include "dispatch/hint.h"

#include <algorithm>

namespace tripguard {

Hint::Hint(const Tree& tree, const Failure& failure) {
  const auto made = make<Route>();
  const Node* node = tree.root.get();
  for (const Node::Edge* edge : tree.path(failure.position)) {
    node = edge->node.get();
    made->hops.push_back({edge->step, node->guards});
  }
  if (!made->hops.empty()) made->hops.back().guards.clear();
  route = made;
  if (failure.of == Failure::Of::guard) guard = node->guards[failure.index];
}

void Screen::follow(const Rc<const Route>& route) {
  if (route_ == route) return;
  route_ = route;
  scope_.mute(!route_->hops.empty());
  value_ = Ref::borrow(Py_None);
  for (const Route::Hop& hop : route_->hops) {
    value_ = hop.step->fetch(value_.get(), scope_);
    const auto holds = [&](const auto& on_the_way) { return on_the_way->holds(value_.get(), scope_); };
    if (value_ && !std::ranges::all_of(hop.guards, holds)) value_ = {};
    if (!value_) break;
  }
}

bool Screen::rules_out(const Hint& hint) {
  // Python may run below, and replace the hint.
  const Rc<const Guard> guard = hint.guard;
  follow(hint.route);
  scope_.mute(!route_->hops.empty());
  return !value_ || (guard && !guard->holds(value_.get(), scope_));
}

void Screen::read(const Tell& tell) {
  const auto reader = tell.sign.read;
  follow(tell.route);
  if (const auto number = value_ ? reader(value_.get()) : std::nullopt) read_ = {route_, {reader, *number}};
}

}  // namespace tripguard
