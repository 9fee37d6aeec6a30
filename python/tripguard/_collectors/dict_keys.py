"""Compares by key the dicts that Dynamo guards by position.

When code walks `kwargs.items()`, Dynamo guards "the key at index 1" and "the value at index 1". One new key
then shifts all the others, and the guards of `use_cache` meet the value of its neighbour.
"""

import collections
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

from tripguard import _core
from tripguard._engine import guards, steps
from tripguard._engine.builder import Built, Failure
from tripguard._engine.kinds import ABSENT, PRESENT, Described, GuardKind, Mismatch
from tripguard._phrases.spelling import keys_by_index
from tripguard._phrases.values import summary

Note = TypeVar("Note")


def is_of_a_key(built: Built[Any], failure: Failure) -> bool:
    return bool(failure.position) and built.tree.path(failure.position)[-1][0].kind == steps.DictKeyAt.name


def by_key(built: Built[Note]) -> Built[Note]:
    """A tree with the same positions, in which each value of a dict is fetched by the key that it had."""

    @functools.cache
    def rebuilt(node: _core.Node) -> _core.Node:
        keys, edges = keys_by_index(node), []
        for step, child in node.edges:
            has_key = step.kind == steps.DictValueAt.name and step.arguments[0] in keys
            way = steps.DictItem(keys[step.arguments[0]]).native() if has_key else step
            edges.append((way, rebuilt(child)))
        return _core.Node(node.guards, edges, node.kept)

    tree = built.tree
    return dataclasses.replace(built, tree=_core.Tree(rebuilt(tree.root), tree.relations, tree.outputs))


def mismatches(node: _core.Node, value: Any) -> Iterator[Mismatch]:
    """The keys that have come, gone or changed places. Nothing, unless the node guards every key."""
    known, required = keys_by_index(node), list(map(GuardKind.of, node.guards))
    if guards.DictLength(len(known)) not in required:
        return
    old, new = dict.fromkeys(known[index] for index in sorted(known)), dict.fromkeys(dict.keys(value))
    yield from (Mismatch(ABSENT, PRESENT, steps.DictItem(it), "attribute") for it in new if it not in old)
    yield from (Mismatch(PRESENT, ABSENT, steps.DictItem(it), "attribute") for it in old if it not in new)
    pairs = zip((it for it in old if it in new), (it for it in new if it in old), strict=True)
    if swapped := next(((first, second) for first, second in pairs if second not in {first}), None):
        before, after = (Described(f"{summary(a)} before {summary(b)}") for a, b in (swapped, swapped[::-1]))
        # The indices do not follow `move_to_end`, which has a guard of its own.
        is_movable = issubclass(type(value), collections.OrderedDict)
        yield Mismatch(
            before, after, "order of insertion into {0}" if is_movable else "order of {0}", "order"
        )
