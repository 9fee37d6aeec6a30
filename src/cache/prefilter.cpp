#include "cache/prefilter.h"

#include <algorithm>

namespace tripguard {

FailedGuard::FailedGuard(const Tree& tree, const Failure& failure) {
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

void Prefilter::follow(const Rc<const Route>& route) {
  if (route_ == route) return;
  route_ = route;
  scope_.set_torch_function_off(!route_->hops.empty());
  value_ = Ref::borrow(Py_None);
  for (const Route::Hop& hop : route_->hops) {
    value_ = hop.step->fetch(value_.get(), scope_);
    const auto holds = [&](const auto& on_the_way) { return on_the_way->holds(value_.get(), scope_); };
    if (value_ && !std::ranges::all_of(hop.guards, holds)) value_ = {};
    if (!value_) break;
  }
}

bool Prefilter::rules_out(const FailedGuard& failed) {
  // Python may run below, and free `failed`.
  const Rc<const Guard> guard = failed.guard;
  follow(failed.route);
  scope_.set_torch_function_off(!route_->hops.empty());
  return !value_ || (guard && !guard->holds(value_.get(), scope_));
}

void Prefilter::read(EntryKey key) {
  follow(key.route);
  const auto number = value_ ? key.discriminant.read(value_.get()) : std::nullopt;
  key.discriminant.number = number.value_or(0);
  readings_.at(reads_++) = {std::move(key), number.has_value()};
}

}  // namespace tripguard
