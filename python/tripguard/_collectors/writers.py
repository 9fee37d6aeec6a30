"""Names the line that made a change, from the engine's journal of writes to dicts."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tripguard import _core
from tripguard._collectors import lines
from tripguard._engine import guards, steps
from tripguard._engine.builder import Built, Failure
from tripguard._engine.kinds import GuardKind, Kind, StepKind
from tripguard._objects.lookups import is_mutable
from tripguard._phrases.spelling import Speller
from tripguard._reports.records import Line

_BY_NAME = (steps.Attribute, guards.LacksAttribute)
_NOTHING: Any = object()

_askers: set[str] = set()


def set_wanted(asker: str, wanted: bool) -> None:
    """Writes are journalled for as long as any asker wants them."""
    (_askers.add if wanted and _core.can_watch_dicts() else _askers.discard)(asker)
    if _askers:
        _core.set_journal_rules(lines.rules())
    else:
        _core.forget_writes()


def is_wanted() -> bool:
    return bool(_askers)


def _fetch(step: _core.Step, parent: object, variables: dict[str, Any]) -> Any:
    if step.kind == steps.Local.name:
        return variables.get(step.arguments[0], _NOTHING)
    if step.kind == steps.Locals.name:
        return variables
    try:
        return step(parent)
    except LookupError:
        return _NOTHING


def value_at(tree: _core.Tree, position: int, variables: dict[str, Any]) -> Any:
    """Raises LookupError if this call has no value there."""
    value = None
    for step, _ in tree.path(position):
        if (value := _fetch(step, value, variables)) is _NOTHING:
            raise LookupError(position)
    return value


def _namespaces(value: Any) -> Iterator[dict[str, Any]]:
    """The dicts in which an attribute of this value may be."""
    if not issubclass(type(value), type | torch.Tensor):
        with contextlib.suppress(LookupError):
            yield steps.InstanceDict().native()(value)
    for kind in steps.TypeMro().native()(value if issubclass(type(value), type) else type(value)):
        if is_mutable(kind):
            yield steps.TypeDict().native()(kind)


def follow(tree: _core.Tree, variables: dict[str, Any]) -> int | None:
    """Journal the writes to each dict that the tree reads. Returns the journal's time, or None if off."""
    if not _askers:
        return None
    pending: list[tuple[_core.Node, Any]] = [(tree.root, None)]
    with torch._C.DisableTorchFunction():
        while pending:
            node, value = pending.pop()
            edges = node.edges
            if issubclass(type(value), dict):
                _core.follow_writes(value)
            reads = [*(StepKind.of(step) for step, _ in edges), *map(GuardKind.of, node.guards)]
            if any(isinstance(it, _BY_NAME) for it in reads):
                for namespace in _namespaces(value):
                    _core.follow_writes(namespace)
            parts = ((child, _fetch(step, value, variables)) for step, child in edges)
            pending += [(child, part) for child, part in parts if part is not _NOTHING]
    return _core.write_serial()


def _slots(read: Kind, value: Any) -> list[tuple[Any, ...]]:
    """What a step or guard reads: `(dict, key)` for one item, or `(dict,)` for the set of keys."""
    if isinstance(read, _BY_NAME):
        return [(namespace, read.attribute) for namespace in _namespaces(value)]
    if not issubclass(type(value), dict):
        return []
    if isinstance(read, steps.Item | guards.DictHas):
        return [(value, read.key)]
    return [(value,)] if isinstance(read, guards.Length | guards.MappingKeys | steps.DictKeyAt) else []


def writer(
    built: Built[Any], speller: Speller, failure: Failure, variables: dict[str, Any], since: int | None
) -> Line | None:
    """The line that last wrote the failing value or, failing that, the nearest container of it."""
    if since is None or failure.what == "relation":
        return None
    levels, node, value = [], built.tree.root, None
    with torch._C.DisableTorchFunction():
        for step, child in built.tree.path(failure.position):
            levels.append(_slots(speller.by_key(node, step), value))
            node, value = child, _fetch(step, value, variables)
            if value is _NOTHING:
                break
        else:
            if failure.what == "guard":
                levels.append(_slots(GuardKind.of(node.guards[failure.number]), value))
    for slots in reversed(levels):
        writes = [write for slot in slots if (write := _core.last_write(*slot)) and write[0] > since]
        if writes:
            return lines.line(*max(writes)[1:])
    return None
