// Steps, guards, relations and trees.
#include "guard/tree.h"
#include "python/bindings.h"
#include "shape/expression.h"

namespace tripguard {
namespace {

template <typename T>
nb::class_<Rc<const T>> bind_kind(nb::module_& module, const char* name) {
  using Held = Rc<const T>;
  return bind_shared<const T>(module, name)
      .def("__init__", [](Held* self, std::string_view kind,
                          const nb::args& arguments) { new (self) Held(T::make(kind, arguments.ptr())); })
      .def_static("kinds", [] { return Kind::names(T::kFamily); })
      .def_prop_ro("kind", [](const Held& self) { return self->name(); })
      .def_prop_ro("arguments", [](const Held& self) { return nb::borrow(self->arguments()); })
      .def("__repr__", [name](const Held& self) {
        return nb::str("{}({!r}, *{!r})").format(name, self->name(), nb::borrow(self->arguments()));
      });
}

// A step or guard that is called on its own has an empty scope.
template <typename Use>
auto in_empty_scope(Use use) {
  const nb::dict locals;
  Scope scope(locals.ptr());
  return use(scope);
}

void bind_kinds(nb::module_& module) {
  bind_kind<Step>(module, "Step")
      .def(
          "__call__",
          [](const Rc<const Step>& self, nb::handle parent) {
            Ref value = in_empty_scope([&](Scope& scope) { return self->fetch(parent.ptr(), scope); });
            if (!value) raise(PyExc_LookupError, "this step leads to no value");
            return to_python(std::move(value));
          },
          nb::arg().none());
  bind_kind<Guard>(module, "Guard")
      .def(
          "__call__",
          [](const Rc<const Guard>& self, nb::handle value) {
            return in_empty_scope([&](Scope& scope) { return self->holds(value.ptr(), scope); });
          },
          nb::arg().none());
}

void bind_relations(nb::module_& module) {
  bind_shared<const Relation>(module, "Relation")
      .def_static("same", &Relation::same)
      .def_static("apart", &Relation::apart)
      .def_static("predicate",
                  [](std::vector<Position> operands, const nb::callable& function) {
                    return Relation::predicate(std::move(operands), to_ref(function));
                  })
      .def_static("by_layout",
                  [](std::vector<Position> operands, const nb::callable& function, bool separate_is_enough) {
                    return Relation::by_layout(std::move(operands), to_ref(function), separate_is_enough);
                  })
      .def_static("expression",
                  [](std::vector<Position> operands, const nb::tuple& program) {
                    return make_expression(std::move(operands), program.ptr());
                  })
      .def_prop_ro("operands", [](const Rc<const Relation>& self) { return self->operands(); });
}

nb::list failures(const Tree& tree, const nb::dict& locals, bool exhaustive) {
  constexpr std::array kNames = {"step", "guard", "relation"};
  Scope scope(locals.ptr());
  const Tree::Outcome outcome = tree.evaluate(scope, exhaustive);
  nb::list found;
  for (const Failure& failure : outcome.failures) {
    nb::list values;
    if (failure.of == Failure::Of::relation) {
      for (const Position operand : tree.relations[failure.index]->operands())
        values.append(to_python(outcome.values[operand]));
    } else if (outcome.values[failure.position]) {
      values.append(to_python(outcome.values[failure.position]));
    }
    found.append(
        nb::make_tuple(kNames.at(static_cast<size_t>(failure.of)), failure.position, failure.index, values));
  }
  return found;
}

}  // namespace

void bind_trees(nb::module_& module) {
  using Edges = std::vector<std::pair<Rc<const Step>, Rc<const Node>>>;
  bind_kinds(module);
  bind_relations(module);

  bind_shared<const Node>(module, "Node")
      .def("__init__",
           [](Rc<const Node>* self, std::vector<Rc<const Guard>> guards, const Edges& parts, bool kept) {
             std::vector<Node::Edge> edges;
             for (const auto& [step, node] : parts) edges.push_back({step, node});
             new (self) Rc<const Node>(Node::make(std::move(guards), std::move(edges), kept));
           })
      .def_prop_ro("guards", [](const Rc<const Node>& self) { return self->guards; })
      .def_prop_ro("size", [](const Rc<const Node>& self) { return self->size; })
      .def_prop_ro("kept", [](const Rc<const Node>& self) { return self->kept; })
      .def_prop_ro("weight", [](const Rc<const Node>& self) { return self->weight; })
      .def_prop_ro("edges", [](const Rc<const Node>& self) {
        Edges edges;
        for (const Node::Edge& edge : self->edges) edges.emplace_back(edge.step, edge.node);
        return edges;
      });

  bind_shared<const Tree>(module, "Tree")
      .def("__init__",
           [](Rc<const Tree>* self, const Rc<const Node>& root, std::vector<Rc<const Relation>> relations,
              std::vector<Position> outputs) {
             new (self) Rc<const Tree>(make<Tree>(root, std::move(relations), std::move(outputs)));
           })
      .def_prop_ro("root", [](const Rc<const Tree>& self) { return self->root; })
      .def_prop_ro("relations", [](const Rc<const Tree>& self) { return self->relations; })
      .def_prop_ro("outputs", [](const Rc<const Tree>& self) { return self->outputs; })
      .def("path",
           [](const Rc<const Tree>& self, Position position) {
             Edges edges;
             for (const Node::Edge* edge : self->path(position)) edges.emplace_back(edge->step, edge->node);
             return edges;
           })
      .def("failures", [](const Rc<const Tree>& self, const nb::dict& locals, bool exhaustive) {
        return failures(*self, locals, exhaustive);
      });
}

}  // namespace tripguard
