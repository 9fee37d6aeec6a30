"""The guard for each fact about what untraced code has read."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from tripguard._dynamo.untraced import steps as ways
from tripguard._dynamo.untraced.facts import Fact, Path, Taken
from tripguard._engine import guards, steps
from tripguard._engine.kinds import GuardKind, StepKind
from tripguard._objects.lookups import ABSENT

from ..framework import GuardCursor
from . import tensor_metadata, values

Sources = dict[int, Any]
"""Where Dynamo has found some of the roots, by their addresses."""


def distinct(facts: Iterable[Fact]) -> Iterator[Fact]:
    """A hit in the backend's cache brings facts that this process has seen for itself too."""
    seen = set()
    for fact in facts:
        path = fact.path
        key = id((path.parent or path).value), path.step, type(path.key), path.key, fact.claim
        if fact.claim != "nothing" and key not in seen:
            seen.add(key)
            yield fact


def _native_step(path: Path, owner: Any) -> StepKind | None:
    if type(path.key) is ways.WeakKey:
        return None
    match path.step:
        case "type":
            return steps.Type()
        case "lookup":
            return steps.TypeLookup(path.key)
        case "dict":
            return steps.InstanceDict()
        case "attribute":
            return steps.Attribute(path.key)
        case "key":
            return steps.DictItem(path.key)
        case "index" if issubclass(type(owner), list | tuple) and path.key >= 0:
            return (steps.ListItem if isinstance(owner, list) else steps.TupleItem)(path.key)
        case "call" if path.key == ((), ()):
            return steps.Referent() if type(owner) is weakref.ref else steps.Call()
    return None


def _native_guard(path: Path, owner: Any) -> GuardKind | None:
    """For the owner, where a step's value is an answer about it."""
    step, key, value, base = path.step, path.key, path.value, ways.builtin_base(owner)
    is_dict = issubclass(type(owner), dict)
    if type(key) is ways.WeakKey:
        return None
    if value is ABSENT:
        lacks = {"lookup": guards.TypeLacks, "attribute": guards.LacksAttribute}.get(step)
        return guards.DictHas(False, key) if step == "key" else lacks and lacks(key)
    match step:
        case "contains" if is_dict or type(owner) in (set, frozenset):
            return (guards.DictHas if is_dict else guards.SetHas)(value, key)
        case "length" if is_dict or type(owner) is base:
            return (guards.DictLength if is_dict else guards.Length)(value)
        case "keys":
            return guards.DictKeys(value, None)
        case "members":
            return guards.Members(value)
        case "contents" if is_dict:
            return guards.DictKeys(tuple(value), tuple(value.values()))
        case "contents":
            return guards.MembersInOrder(value) if base in (set, frozenset) else guards.Exact(base(value))
    return None


def _follow(root: GuardCursor, path: Path, sources: Sources) -> GuardCursor:
    """The cursor on a value that has further facts below it."""
    if path.parent and not path.is_held:
        return _step(root, path, sources)
    source = None if path.is_held else sources.get(id(path.value))
    return root.at(source) if source else root.held(path.value, str(path))


def _step(root: GuardCursor, path: Path, sources: Sources) -> GuardCursor:
    assert path.parent
    managers = vars(root.builder).setdefault("_tripguard_paths", {})
    if path not in managers:
        parent = _follow(root, path.parent, sources)
        native = _native_step(path, parent.value) if path.value is not ABSENT else None
        step = native.native() if native else Taken(ways.take, path.step, path.key)
        if isinstance(step, Taken):
            step.is_in_a_namespace = path.is_in_a_namespace()
        # PyTorch would merge two steps that have the same text.
        managers[path] = parent.step("lambda", f"{path.way()} <{len(managers)}>", path.value, step).manager
    return GuardCursor(root.builder, root.guard, managers[path], path.way(), path.value)


def require(root: GuardCursor, fact: Fact, sources: Sources) -> None:
    path = fact.path
    condition = f"{path.way()} is {'absent' if path.value is ABSENT else 'unchanged'}"
    if path.parent and (guard := _native_guard(path, path.parent.value)):
        _follow(root, path.parent, sources).require(guard, condition)
        return
    cursor = _step(root, path, sources) if path.parent else _follow(root, path, sources)
    match fact.claim:
        case "exact" if path.value is ABSENT:
            cursor.require(ways.is_absent, condition)
        case "exact":
            values.require_exact(cursor)
        case "type":
            cursor.require_type()
        case "layout":
            tensor_metadata.require_layout(cursor)
        case "code":
            cursor.require_code()
        case "same":
            if not type(path.value).__weakrefoffset__:  # or another object could take its address
                root.held(path.value, str(path))
            cursor.require_same()
        case "alias":
            assert fact.other
            cursor.require_alias(_follow(root, fact.other, sources))
