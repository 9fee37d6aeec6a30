"""Saves a guard tree, and builds it again. Equal subtrees are written once, as the engine holds them."""

import array
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._C._dynamo.guards import dict_version
from torch._functorch._aot_autograd import utils as aot_utils
from torch.utils import _pytree as pytree

from tripguard import _core
from tripguard._dynamo import operators
from tripguard._dynamo.lowering.draft import Note
from tripguard._dynamo.saving import descriptions, kernels, locations, notes, ranks, reading
from tripguard._dynamo.saving.errors import NotSaveable, Rejected
from tripguard._dynamo.saving.writing import READER, Call, Writer
from tripguard._engine import guards
from tripguard._engine.builder import Built
from tripguard._engine.kinds import Address, GuardKind, RelationKind
from tripguard._objects.fingerprints import digest


class _WholeDict(NamedTuple):
    """A saved guard that a whole dict is unchanged. It goes by the dict as it is when the tree is built."""

    table: Any
    by_version: bool

    def guard(self, kept_alive: list[object]) -> _core.Guard:
        if self.by_version:
            return guards.DictStamp(dict_version, dict_version(self.table)).native()
        kept_alive.append(parts := [part for item in dict.items(self.table) for part in item])
        return guards.DictIs(tuple(map(id, parts))).native()


class SavedTree(NamedTuple):
    nodes: list[tuple[list[Any], list[tuple[Any, int]], bool]]
    """Each node's guards, edges and `kept` flag. An edge has the index of its child, which comes earlier."""
    relations: list[tuple[RelationKind, list[int]]]
    outputs: list[int]
    first_note: bytes
    has_whole_dicts: bool

    def build(self, saved_notes: bytes, reader: reading.Reader, kept_alive: list[object]) -> Built[Note]:
        nodes: list[_core.Node] = []
        for listed, edges, kept in self.nodes:
            made = [it.guard(kept_alive) if type(it) is _WholeDict else it for it in listed]
            nodes.append(_core.Node(made, [(step, nodes[index]) for step, index in edges], kept))
        tree = _core.Tree(nodes[-1], [kind(operands) for kind, operands in self.relations], self.outputs)
        guard_notes, relation_notes = notes.loaded(saved_notes, reader.texts)
        first_note, kinds = array.array("I", self.first_note), [kind for kind, _ in self.relations]
        return Built(tree, guard_notes, first_note, relation_notes, kinds)


class _Flattener:
    def __init__(self, writer: Writer) -> None:
        self.nodes: list[Any] = []
        self.whole_dicts: dict[int, Any] = {}
        self._writer = writer
        self._indices: dict[_core.Node, int] = {}
        self._shared: dict[object, object] = {}

    def add(self, root: _core.Node) -> None:
        pending = [root]  # no recursion: a tree can be deeper than Python's stack
        while pending:
            if (node := pending[-1]) in self._indices:
                pending.pop()
            elif waiting := [child for _, child in node.edges if child not in self._indices]:
                pending += reversed(waiting)
            else:
                self._indices[node] = self._append(*self._parts(node), node.kept)

    def _append(self, *node: object) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _parts(self, node: _core.Node) -> tuple[list[object], list[tuple[object, int]]]:
        value = (location := self._writer.locations.at_nodes.get(node)) and location.value
        if value is operators.registrations:
            return [], [(step, self._registration(*step.arguments)) for step, _ in node.edges]
        edges = [(self._step(step), self._child(step, child)) for step, child in node.edges]
        return [self._guard(it, value) for it in node.guards], edges

    def _child(self, step: _core.Step, child: _core.Node) -> int:
        """Beside each guard on a tensor of the current GPU, one pins that GPU. Loading pins its own."""
        if step.kind == "constant" and step.arguments[0] is torch._C._accelerator_getDeviceIndex:
            ((call, answer),) = child.edges
            pinned = self._append([Call(_is_this_device)] * len(answer.guards), [], answer.kept)
            return self._append(list(child.guards), [(call, pinned)], child.kept)
        return self._indices[child]

    def _registration(self, operator: str) -> int:
        return self._append([Call(kernels.guard_for, operator, kernels.digest_of(operator))], [], False)

    def _step(self, step: _core.Step) -> object:
        if step.kind == "constant" and type(table := step.arguments[0]) is dict:
            return Call(reading.native, "Step", "constant", (self._table(table),))
        return self._shared.setdefault(step, step)

    def _table(self, table: dict[Any, Any]) -> object:
        """What to save for a constant dict: a copy of a table of held objects, or else a reference to it."""
        if locations.is_held_table(table):
            held = {key: self._writer.reference(it) if type(it) is dict else it for key, it in table.items()}
            return {key: it for key, it in held.items() if key in self._writer.locations.by_address}
        return self._writer.reference(table)

    def _guard(self, guard: _core.Guard, value: Any) -> object:
        if guard not in self._shared:
            self._shared[guard] = self._new_guard(guard, value)
        return self._shared[guard]

    def _new_guard(self, guard: _core.Guard, value: Any) -> object:
        kind, writer = GuardKind.of(guard), self._writer
        if isinstance(kind, guards.DictStamp | guards.DictIs):
            self.whole_dicts[id(value)] = value
            return _WholeDict(writer.reference(value), isinstance(kind, guards.DictStamp))
        for name, argument in vars(kind).items():
            if kind.types[name] in (Address, tuple[Address, ...]):
                addresses = argument if isinstance(argument, tuple) else [argument]
                for address in filter(None, addresses):
                    writer.address(address)  # it raises for an object that cannot be found
        if (
            isinstance(kind, guards.Tensor)
            and ranks.may_change_device()
            and ranks.is_the_current_gpu(kind.device)
        ):
            return Call(_on_this_device, guard)
        return guard


def _is_this_device() -> _core.Guard:
    return guards.Equals(torch.accelerator.current_device_index()).native()


def _on_this_device(guard: _core.Guard) -> _core.Guard:
    kind: Any = GuardKind.of(guard)
    index = torch.accelerator.current_device_index()
    moved = {"device_index": index, "device": torch.device(kind.device.type, index)}
    return guards.Tensor(*(vars(kind) | moved).values()).native()


def without(built: Built[Note], conditions: Sequence[object]) -> Built[Note]:
    """The tree of a variant, less the tests of whether its change lasts."""
    root, tree = built.tree.root, built.tree
    is_kept = [
        not any(it is other for it in guard.arguments for other in conditions) for guard in root.guards
    ]
    node = _core.Node(list(itertools.compress(root.guards, is_kept)), root.edges, root.kept)
    kept_notes = [*itertools.compress(built.guard_notes, is_kept), *built.guard_notes[len(is_kept) :]]
    first_note = [max(it - is_kept.count(False), 0) for it in built.first_note]
    shorter = _core.Tree(node, tree.relations, tree.outputs)
    return dataclasses.replace(built, tree=shorter, guard_notes=kept_notes, first_note=first_note)


def saved(built: Built[Note], writer: Writer) -> tuple[SavedTree, Iterator[Call]]:
    """The tree in saveable form, and checks for loading. Take those only once the tree has been written."""
    flattener, tree = _Flattener(writer), built.tree
    flattener.add(tree.root)
    relations = [(kind, it.operands) for kind, it in zip(built.relation_kinds, tree.relations, strict=True)]
    first_note = array.array("I", built.first_note).tobytes()

    def check(table: dict[Any, Any]) -> Call:
        way = writer.way(writer.locations.by_address[id(table)])
        return Call(_same_items, READER, way, _items(table, writer.bound, writer.salt))

    checks = map(check, flattener.whole_dicts.values())
    has_whole_dicts = bool(flattener.whole_dicts)
    return SavedTree(flattener.nodes, relations, tree.outputs, first_note, has_whole_dicts), checks


def _items(table: dict[Any, Any], bound: dict[int, Any], salt: bytes) -> str:
    """A digest of a dict's items. For pytree, only of classes that the entry has met: imports add others."""
    items = list(dict.items(table))
    if table is pytree.SUPPORTED_NODES:
        met = (it for it in items if id(it[0]) in bound or it[0].__module__ in ("builtins", "collections"))
        return digest(salt, sorted(map(descriptions.contents, met)))
    return digest(salt, descriptions.contents(items))


def _same_items(reader: reading.Reader, way: reading.Way, expected: str) -> None:
    if _items(way.value, reader.bound, reader.salt) != expected:
        raise Rejected(f"{way.spelled(reader)} has other items")


def _has_no_hooks_to_inline(_variables: object = None) -> bool:
    return not aot_utils.saved_tensors_hooks_are_inlineable(aot_utils.top_saved_tensors_hooks())


def _hooks_check() -> object:
    return _has_no_hooks_to_inline


def special(_writer: Writer, value: object) -> Call | None:
    """Replace PyTorch's native guard on saved tensor hooks, which cannot be pickled, by a Python test."""
    if type(value).__name__ != "AUTOGRAD_SAVED_TENSORS_HOOKS":
        return None
    if not _has_no_hooks_to_inline():
        raise NotSaveable("it has compiled in saved tensor hooks", "Give hooks that are not FX graphs")
    return Call(_hooks_check)
