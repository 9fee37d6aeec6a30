"""Where another process can find each object that a tree's guards have met.

The best way is the one that the trace took: `self.act.__class__` finds a local class, and finds whichever
class has taken its place. A name serves only for what no such way leads to.
"""

import collections
import dataclasses
import types
import weakref
from collections.abc import Callable, Collection
from typing import Any

import torch

from tripguard import _core
from tripguard._dynamo import names, operators
from tripguard._dynamo.lowering.draft import Note
from tripguard._dynamo.saving import descriptions
from tripguard._dynamo.saving.errors import NotSaveable
from tripguard._engine import steps
from tripguard._engine.builder import Built
from tripguard._objects import owners

_TYPE, _CONSTANTS = steps.Type().native(), steps.Attribute("co_consts").native()
_GLOBALS = steps.Attribute("__globals__").native()
_Edges = list[tuple[_core.Step, _core.Node, int]]


@dataclasses.dataclass(eq=False, slots=True)
class Location:
    value: Any
    parent: "Location | None" = None
    step: _core.Step | None = None
    """The step that leads here from the parent or, without one, from the frame's variables."""
    position: int | None = None
    """The position in the guard tree, which serves to name the value to the user."""
    name: names.Name | None = None
    """How to find the value by name, where no step leads to it."""


@dataclasses.dataclass
class _Root:
    """An object that the tree holds by itself, with the guards below it."""

    value: Any
    node: _core.Node
    position: int


def is_held_table(value: object) -> bool:
    """Whether this is the dict, keyed by address, in which `GuardCursor.held` keeps objects."""
    return type(value) is dict and bool(value) and all(type(key) is int for key in value)


def is_trusted_by_name(value: Any) -> bool:
    """Whether to find an object by name. Not a user's function: the code may call another of that name."""
    if type(value) is types.FunctionType:
        return not owners.is_users(value.__globals__.get("__name__"))
    return issubclass(type(value), type | types.ModuleType) or not owners.is_users(type(value).__module__)


class Locations:
    """Walks a tree beside the values of the call that it was made for.

    Args:
        generated: The globals that Dynamo has added. They are not there until the entry is loaded.
        spell: Gives the source at a position of the tree, in the user's names.
        guess_at: None, or `BackendCall.guess_at`, for an object that has no other way to it.
    """

    def __init__(
        self,
        built: Built[Note],
        frame: Any,
        generated: Collection[str],
        spell: Callable[[int], str],
        guess_at: Any,
    ) -> None:
        self._built, self._spell, self._guess_at = built, spell, guess_at
        self.globals = Location(frame.f_globals)
        self.code = Location(frame.f_code)
        self.by_address: dict[int, Location] = {id(it.value): it for it in (self.globals, self.code)}
        self.other_ways: dict[int, list[Location]] = collections.defaultdict(list)
        """By address: where else the object was met, with no guard on its identity."""
        self.at_nodes: dict[_core.Node, Location] = {}
        """The first place at which each node has guarded a value."""
        self.held: set[int] = set()
        """The addresses of the objects that the tree holds by itself."""
        self._variables, self._generated_keys = frame.f_locals, [(it,) for it in generated]
        self._edges: dict[_core.Node, _Edges] = {}
        self._roots: list[_Root] = []
        self._add_nested_code(self.code)
        self._walk(Location(None), built.tree.root, 0)
        self._walk_roots()
        for index, mode in enumerate(torch.overrides._get_current_function_mode_stack()):
            self._add(Location(type(mode), name=(mode_class, index)))

    def find(self, value: object) -> Location | None:
        if (known := self.by_address.get(id(value))) is not None:
            return known
        name = names.name_of(value) if is_trusted_by_name(value) else None
        name = name or (self._guess_at and self._guess_at(value))
        return self._add(Location(value, name=name)) if name else None

    def words(self, location: Location) -> str:
        if location.position is None:
            return descriptions.title(location.value)
        return self._spell(location.position).removesuffix(".__code__") or descriptions.title(location.value)

    def stack(self, location: Location) -> Any:
        """Where the user's code relied on the value."""
        notes = self._built.notes_below(location.position) if location.position else ()
        return next((it.user_stack for it in notes if it.user_stack), None)

    def _add(self, location: Location) -> Location:
        first = self.by_address.setdefault(id(location.value), location)
        if first is location and type(location.value) is types.CodeType:
            self._add_nested_code(location)
        return first

    def _add_nested_code(self, outer: Location) -> None:
        constants = Location(outer.value.co_consts, outer, _CONSTANTS)
        for index, constant in enumerate(constants.value):
            if type(constant) is types.CodeType:
                self._add(Location(constant, constants, steps.TupleItem(index).native(), outer.position))

    def _edges_of(self, node: _core.Node) -> _Edges:
        """A node's edges: the step, the child, and the child's position relative to the node's."""
        if (edges := self._edges.get(node)) is None:
            edges = self._edges[node] = []
            offset = 1
            for step, child in node.edges:
                edges.append((step, child, offset))
                offset += child.size
        return edges

    def _walk(self, start: Location, start_node: _core.Node, start_position: int) -> None:
        pending = [(start, start_node, start_position)]
        for location, node, position in pending:  # the shortest ways come first
            value = location.value
            self.at_nodes.setdefault(node, location)
            if value is operators.registrations:  # loading fills it in
                continue
            if position and id(type(value)) not in self.by_address:
                self._add(Location(type(value), location, _TYPE, position))
            if type(value) is types.FunctionType:
                self._add(Location(value.__globals__, location, _GLOBALS, position))
            for step, child, offset in self._edges_of(node):
                if position == 0 and step.kind == "constant":
                    self._hold(step.arguments[0], child, offset)
                elif value is self.globals.value and step.arguments[:1] in self._generated_keys:
                    self._roots.append(_Root(step(value), child, position + offset))
                else:
                    found = step(value) if position else from_variables(self._variables, step)
                    further = Location(found, location if position else None, step, position + offset)
                    if self._add(further) is not further and not _checks_identity(child):
                        self.other_ways[id(found)].append(further)
                    pending.append((further, child, position + offset))

    def _hold(self, value: Any, node: _core.Node, position: int) -> None:
        root = _Root(value, node, position)
        self._roots += self._children(root) if is_held_table(value) else [root]

    def _walk_roots(self) -> None:
        """Walk below each root. A root is found by name only if no walk from an earlier one leads to it."""
        while self._roots:
            roots, self._roots = [it for root in self._roots for it in self._unwrapped(root)], []
            ready = [it for it in roots if id(it.value) in self.by_address]
            classes = [it for it in roots if isinstance(it.value, type)]
            for are_users in (False, True):
                alike = (it for it in classes if owners.is_users(it.value.__module__) is are_users)
                others = (it for it in roots if not isinstance(it.value, type))
                ready = ready or [it for it in (*others, *alike) if self.find(it.value)]
            if roots and not ready:
                raise unfindable(roots[0].value, self.stack(Location(None, position=roots[0].position)))
            done = set(map(id, ready))
            self._roots = [it for it in roots if id(it) not in done]
            for root in ready:
                location = self.by_address[id(root.value)]
                location.position = location.position or root.position
                self.held.add(id(root.value))
                self._walk(location, root.node, root.position)

    def _unwrapped(self, root: _Root) -> list[_Root]:
        return self._children(root) if isinstance(root.value, weakref.ref) else [root]

    def _children(self, root: _Root) -> list[_Root]:
        edges = self._edges_of(root.node)
        return [_Root(step(root.value), child, root.position + offset) for step, child, offset in edges]


def unfindable(value: object, stack: Any = None) -> NotSaveable:
    reason = f"it relies on {descriptions.title(value)}, which a new process could not find"
    return NotSaveable(reason, "Keep it in an argument, an attribute or a global that the code reads", stack)


def _checks_identity(node: _core.Node) -> bool:
    return any(it.kind == "is" for it in node.guards)


def from_variables(variables: dict[str, Any], step: _core.Step) -> Any:
    if step.kind == "local":
        return variables[step.arguments[0]]
    return variables if step.kind == "locals" else step(variables)


def mode_class(index: int) -> type:
    return type(torch.overrides._get_current_function_mode_stack()[index])
