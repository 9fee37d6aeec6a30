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
from tripguard._engine.kinds import ABSENT
from tripguard._engine.objects import is_same, real_keys
from tripguard._library.changes import Difference, WeakValue
from tripguard._library.parts import Part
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


def require_constant_list(part: Part) -> None:
    part.require(guards.Exact(list(part.value)), tuple(part.value), _of_list)


def _of_list(path: str, old: tuple[Any, ...], value: Any) -> list[Difference]:
    if type(value) is not list:
        return [Difference(path, list(old), value)]
    pairs = enumerate(itertools.zip_longest(old, value, fillvalue=ABSENT))
    return [Difference(f"{path}[{i}]", before, now) for i, (before, now) in pairs if not is_same(now, before)]


def require_type(needs: Requirements, part: Part) -> None:
    kind, place = type(part.value), part.place
    needs.rely_on(f"type({part.path})", kind)
    part.require(guards.Type(id(kind)), WeakValue(kind), covers=True)
    # The type guard goes first: the other guards may assume the class, and its failure hides theirs.
    first = guards.Type(id(kind)).native()
    place.guards = {first: place.guards[first], **place.guards}


def require_identity(needs: Requirements, part: Part) -> None:
    # Each access makes a new bound method, so its function and its `self` are guarded instead.
    if type(part.value) is types.MethodType:
        require_type(needs, part)
        for name in ("__func__", "__self__"):
            require_identity(needs, part.attribute(name))
    else:
        needs.rely_on(part.path, part.value)
        part.require_address()


def _equals(expected: object, value: object) -> bool:
    return bool(value == expected)


class Exact:
    """Guards a value part by part, so that 1 is not 1.0 at any depth, and a witness covers the parts."""

    def __init__(self, needs: Requirements) -> None:
        self._needs = needs
        self._open: set[int] = set()

    def value(self, part: Part, is_key: bool = False) -> None:
        example = part.value
        kind: Any = type(example)
        if _core.is_constant(example):
            part.require_constant()
        elif pytorch.is_tensor(example) or pytorch.is_array(example):
            if not is_key:
                raise TypeError(f"{part.path} is a tensor or an array: guard it with tensor() or data_ptr()")
            require_identity(self._needs, part)
        elif kind.__eq__ is object.__eq__ or issubclass(kind, enum.Enum | types.MethodType):
            require_identity(self._needs, part)
        elif id(example) in self._open:
            raise ValueError(f"{part.path} contains itself: guard it with identity(), or use tripguard.pin")
        else:
            require_type(self._needs, part)
            self._open.add(id(example))
            self._contents(part, is_key)
            self._open.remove(id(example))

    def keys(self, part: Part) -> None:
        listed = part.named(f"{part.path}.keys()")
        if type(part.value) in PLAIN_DICTS and are_constants(part.value):
            require_type(self._needs, part)
            keys = real_keys(part.value)
            guard = guards.DictKeys(keys, None)
            listed.require(guard, keys, lambda at, old, now: [Difference(at, old, tuple(now))])
        else:
            self.value(part.step(steps.Apply(_keys), _keys(part.value), listed.path), is_key=True)

    def _contents(self, part: Part, is_key: bool) -> None:
        example, kind, path = part.value, type(part.value), part.path
        if kind is list and len(example) > _LONGEST_WITNESSED and are_constants(example):
            require_constant_list(part)
        elif issubclass(kind, list | tuple):
            part.require(guards.Length(len(example)))
            step = steps.ListItem if issubclass(kind, list) else steps.TupleItem
            for index, item in enumerate(example):
                self.value(part.step(step(index), item, f"{path}[{index}]"), is_key)
        elif issubclass(kind, dict):
            self.keys(part)
            for index, (key, item) in enumerate(dict.items(example)):
                step_to = steps.DictItem(key) if _core.is_constant(key) else steps.DictValueAt(index)
                self.value(part.step(step_to, item, spell(path, steps.Item(key))), is_key)
            if issubclass(kind, collections.OrderedDict) and not are_constants(example):
                self.value(part.fetch(steps.Apply(_stored_keys), f"{path}.keys()"), is_key=True)
        elif issubclass(kind, set | frozenset) and are_constants(example):
            part.require(guards.Members(frozenset(example)))
        elif issubclass(kind, set | frozenset | collections.deque):
            self.value(part.fetch(steps.Apply(tuple), f"tuple({path})"), is_key)
        elif dataclasses.is_dataclass(kind):
            for name in (field.name for field in dataclasses.fields(kind) if hasattr(example, field.name)):
                self.value(part.attribute(name), is_key)
        elif kind is types.SimpleNamespace:
            self.value(part.fetch(steps.InstanceDict(), f"vars({path})"), is_key)
        else:
            self._by_equality(part)

    def _by_equality(self, part: Part) -> None:
        example, kind, path = part.value, type(part.value), part.path
        try:
            expected = copy.deepcopy(example)
            comparable = bool(example == expected)
        except Exception:
            comparable = False
        if not comparable:
            raise TypeError(f"{path} is not equal to a copy of itself: guard its parts, or its identity()")
        if is_mutable(kind) or kind.__hash__ is None:
            part.require(guards.Predicate(self._needs.callable(_equals, expected)), expected)
        else:  # such as a NumPy dtype, which is compared without a call to Python
            part.require(guards.Equals(example), expected)
        # A NumPy float or a Decimal can equal one of another sign or precision.
        if issubclass(kind, numbers.Number):
            self.value(part.fetch(steps.Apply(repr), f"repr({path})"))


def _keys(mapping: Any) -> tuple[object, ...]:
    return tuple(mapping.keys())


def _stored_keys(mapping: Any) -> tuple[object, ...]:
    return tuple(dict.keys(mapping))
