"""Guards on a value's class, identity and exact contents."""

import collections
import copy
import dataclasses
import enum
import itertools
import numbers
import types
from typing import Any

from tripguard import _core
from tripguard._engine import guards, steps
from tripguard._engine.kinds import ABSENT, StepKind
from tripguard._engine.objects import is_same, real_keys
from tripguard._library.changes import Difference, Note, Spot, WeakValue
from tripguard._library.requirements import Requirements
from tripguard._objects.lookups import is_mutable
from tripguard._phrases.spelling import spell
from tripguard._torch import pytorch

# Dict classes whose `len`, `in` and `keys` the engine's dict guards reproduce exactly.
PLAIN_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
# One guard for each item lets a witness cover a list, but is slow to build. A longer list of constants gets a
# single guard.
_LONGEST_WITNESSED = 10_000


def are_constants(values: Any) -> bool:
    return all(map(_core.is_constant, values))


def require_constant_list(place: Spot, path: str, items: list[Any]) -> None:
    place.require(Note(path, tuple(items), _of_list), guards.Exact(list(items)))


def _of_list(path: str, old: tuple[Any, ...], value: Any) -> list[Difference]:
    if type(value) is not list:
        return [Difference(path, list(old), value)]
    pairs = enumerate(itertools.zip_longest(old, value, fillvalue=ABSENT))
    return [Difference(f"{path}[{i}]", before, now) for i, (before, now) in pairs if not is_same(now, before)]


def require_type(needs: Requirements, place: Spot, path: str, example: object) -> None:
    kind = type(example)
    needs.rely_on(f"type({path})", kind)
    place.require(Note(path, WeakValue(kind), covers=True), guards.Type(id(kind)))
    # The type guard goes first: the other guards may assume the class, and its failure hides theirs.
    first = guards.Type(id(kind)).native()
    place.guards = {first: place.guards[first], **place.guards}


def require_identity(needs: Requirements, place: Spot, path: str, example: Any) -> None:
    # Each access makes a new bound method, so its function and its `self` are guarded instead.
    if type(example) is types.MethodType:
        require_type(needs, place, path, example)
        for name in ("__func__", "__self__"):
            part, at = getattr(example, name), f"{path}.{name}"
            require_identity(needs, needs.follow(place, [steps.Attribute(name)], at, part), at, part)
    else:
        needs.rely_on(path, example)
        place.require(Note(path, WeakValue(example), covers=True), guards.Is(id(example)))


def _equals(expected: object, value: object) -> bool:
    return bool(value == expected)


class Exact:
    """Guards a value part by part, so that 1 is not 1.0 at any depth, and a witness covers the parts."""

    def __init__(self, needs: Requirements) -> None:
        self._needs = needs
        self._open: set[int] = set()

    def value(self, place: Spot, path: str, example: Any, *, is_key: bool = False) -> None:
        kind: Any = type(example)
        if _core.is_constant(example):
            place.require(Note(path, example), guards.Exact(example))
        elif pytorch.is_tensor(example) or pytorch.is_array(example):
            if not is_key:
                raise TypeError(f"{path} is a tensor or an array: guard it with tensor() or data_ptr()")
            require_identity(self._needs, place, path, example)
        elif kind.__eq__ is object.__eq__ or issubclass(kind, enum.Enum | types.MethodType):
            require_identity(self._needs, place, path, example)
        elif id(example) in self._open:
            raise ValueError(f"{path} contains itself: guard it with identity(), or use tripguard.pin")
        else:
            require_type(self._needs, place, path, example)
            self._open.add(id(example))
            self._parts(place, path, example, is_key)
            self._open.remove(id(example))

    def keys(self, place: Spot, path: str, example: Any) -> None:
        if type(example) in PLAIN_DICTS and are_constants(example):
            require_type(self._needs, place, path, example)
            keys = real_keys(example)
            note = Note(f"{path}.keys()", keys, lambda at, old, now: [Difference(at, old, tuple(now))])
            place.require(note, guards.DictKeys(keys, None))
        else:
            self._part(place, steps.Apply(_keys), f"{path}.keys()", _keys(example), True)

    def _part(self, place: Spot, step: StepKind, path: str, example: object, is_key: bool) -> None:
        self.value(self._needs.follow(place, [step], path, example), path, example, is_key=is_key)

    def _parts(self, place: Spot, path: str, example: Any, is_key: bool) -> None:
        kind = type(example)
        if kind is list and len(example) > _LONGEST_WITNESSED and are_constants(example):
            require_constant_list(place, path, example)
        elif issubclass(kind, list | tuple):
            place.require(Note(path), guards.Length(len(example)))
            step = steps.ListItem if issubclass(kind, list) else steps.TupleItem
            for index, item in enumerate(example):
                self._part(place, step(index), f"{path}[{index}]", item, is_key)
        elif issubclass(kind, dict):
            self.keys(place, path, example)
            for index, (key, item) in enumerate(dict.items(example)):
                step_to = steps.DictItem(key) if _core.is_constant(key) else steps.DictValueAt(index)
                self._part(place, step_to, spell(path, steps.Item(key)), item, is_key)
            if issubclass(kind, collections.OrderedDict) and not are_constants(example):
                self._part(place, steps.Apply(_stored_keys), f"{path}.keys()", _stored_keys(example), True)
        elif issubclass(kind, set | frozenset) and are_constants(example):
            place.require(Note(path), guards.Members(frozenset(example)))
        elif issubclass(kind, set | frozenset | collections.deque):
            self._part(place, steps.Apply(tuple), f"tuple({path})", tuple(example), is_key)
        elif dataclasses.is_dataclass(kind):
            for name in (field.name for field in dataclasses.fields(kind) if hasattr(example, field.name)):
                self._part(place, steps.Attribute(name), f"{path}.{name}", getattr(example, name), is_key)
        elif kind is types.SimpleNamespace:
            self._part(place, steps.InstanceDict(), f"vars({path})", vars(example), is_key)
        else:
            self._by_equality(place, path, example)

    def _by_equality(self, place: Spot, path: str, example: object) -> None:
        try:
            expected = copy.deepcopy(example)
            comparable = bool(example == expected)
        except Exception:
            comparable = False
        if not comparable:
            raise TypeError(f"{path} is not equal to a copy of itself: guard its parts, or its identity()")
        note = Note(path, expected)
        if is_mutable(type(example)) or type(example).__hash__ is None:
            place.require(note, guards.Predicate(self._needs.callable(_equals, expected)))
        else:  # such as a NumPy dtype, which is compared without a call to Python
            place.require(note, guards.Equals(example))
        # A NumPy float or a Decimal can equal one of another sign or precision.
        if issubclass(type(example), numbers.Number):
            self._part(place, steps.Apply(repr), f"repr({path})", repr(example), False)


def _keys(mapping: Any) -> tuple[object, ...]:
    return tuple(mapping.keys())


def _stored_keys(mapping: Any) -> tuple[object, ...]:
    return tuple(dict.keys(mapping))
