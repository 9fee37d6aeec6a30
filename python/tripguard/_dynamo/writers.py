"""Names the line that made a change, from the engine's journal of writes to dicts."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from tripguard import _core
from tripguard._dynamo import lines
from tripguard._dynamo.changes import Failure
from tripguard._dynamo.spelling import Speller
from tripguard._reports.records import Line

_BY_NAME = ("attribute", "generic_attribute", "type_lookup")
_NOTHING: Any = object()
_IMMUTABLE_TYPE = 1 << 8

_askers: set[str] = set()


def set_wanted(asker: str, wanted: bool) -> None:
    """Writes are followed while anyone wants that."""
    (_askers.add if wanted and _core.can_watch_dicts() else _askers.discard)(asker)
    if _askers:
        _core.set_journal_rules(lines.rules())
    else:
        _core.forget_writes()


def _fetch(step: _core.Step, parent: object, variables: dict[str, Any]) -> Any:
    if step.kind == "local":
        return variables.get(step.arguments[0], _NOTHING)
    try:
        return step(parent)
    except LookupError:
        return _NOTHING


def _namespaces(value: Any) -> Iterator[dict[str, Any]]:
    """The dicts in which an attribute of this value may be."""
    if not issubclass(type(value), type | torch.Tensor):
        with contextlib.suppress(LookupError):
            yield _core.Step("instance_dict")(value)
    for kind in _core.Step("type_mro")(value if issubclass(type(value), type) else type(value)):
        if not kind.__flags__ & _IMMUTABLE_TYPE:
            yield _core.Step("type_dict")(kind)


def follow(tree: _core.Tree, variables: dict[str, Any]) -> int | None:
    """Follow every dict that the tree reads. Return the journal's time, or None if nobody wants this."""
    if not _askers:
        return None
    pending: list[tuple[_core.Node, Any]] = [(tree.root, None)]
    with torch._C.DisableTorchFunction():
        while pending:
            node, value = pending.pop()
            edges = node.edges
            if issubclass(type(value), dict):
                _core.follow_writes(value)
            if any(step.kind in _BY_NAME for step, _ in edges) or any(
                "lacks" in it.kind for it in node.guards
            ):
                for namespace in _namespaces(value):
                    _core.follow_writes(namespace)
            parts = ((child, _fetch(step, value, variables)) for step, child in edges)
            pending += [(child, part) for child, part in parts if part is not _NOTHING]
    return _core.write_serial()


def _slots(kind: str, arguments: tuple[Any, ...], value: Any) -> list[tuple[Any, ...]]:
    """The dicts, each with a key or with none for its set of keys, that a step or a guard reads."""
    if kind in (*_BY_NAME, "lacks_attribute", "type_lacks"):
        return [(namespace, arguments[0]) for namespace in _namespaces(value)]
    if not issubclass(type(value), dict):
        return []
    if kind in ("item", "dict_item", "dict_has"):
        return [(value, arguments[-1])]
    return [(value,)] if kind in ("dict_length", "length", "mapping_keys", "dict_key_at") else []


def writer(
    tree: _core.Tree, speller: Speller, failure: Failure, variables: dict[str, Any], since: int
) -> Line | None:
    """The last write to the failing value or, if there has been none, to the nearest one that holds it."""
    what, position, index, _ = failure
    if what == "relation":
        return None
    levels, node, value = [], tree.root, None
    with torch._C.DisableTorchFunction():
        for step, child in tree.path(position):
            if step.kind == "dict_value_at" and step.arguments[0] in speller.keys(node):
                levels.append(_slots("item", (speller.keys(node)[step.arguments[0]],), value))
            else:
                levels.append(_slots(step.kind, step.arguments, value))
            node, value = child, _fetch(step, value, variables)
            if value is _NOTHING:
                break
        else:
            if what == "guard":
                levels.append(_slots(node.guards[index].kind, node.guards[index].arguments, value))
    for slots in reversed(levels):
        writes = [write for slot in slots if (write := _core.last_write(*slot)) and write[0] > since]
        if writes:
            return lines.line(*max(writes)[1:])
    return None
