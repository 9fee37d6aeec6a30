"""Guards on a value's class, identity and exact contents."""

import collections
import copy
import dataclasses
import enum
import numbers
import types
from typing import Any

from tripguard import _core
from tripguard._library import contents, pytorch
from tripguard._library.changes import Difference, Former, Note
from tripguard._library.contents import Spot
from tripguard._library.requirements import Requirements

# Their own methods say all that there is to say of them.
PLAIN_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
_IMMUTABLE_TYPE = 1 << 8
# A guard for each item earns a list its own witness, but takes time to build.
_LONGEST_WITNESSED = 10_000


def is_mutable_class(kind: type) -> bool:
    return not kind.__flags__ & _IMMUTABLE_TYPE


def _of_class(path: str, old: object, value: object) -> list[Difference]:
    return [Difference(f"type({path})", old, type(value))]


def require_type(needs: Requirements, place: Spot, path: str, example: object) -> None:
    kind = type(example)
    needs.rely_on(f"type({path})", kind)
    place.require(Note(path, Former(kind), _of_class, covers=True), "type", id(kind))
    # The other guards may take the class for granted, and a wrong class explains all else.
    first = _core.Guard("type", id(kind))
    place.guards = {first: place.guards[first], **place.guards}


def require_identity(needs: Requirements, place: Spot, path: str, example: Any) -> None:
    # A bound method is made anew on each access, so its parts stand for it.
    if type(example) is types.MethodType:
        require_type(needs, place, path, example)
        for name in ("__func__", "__self__"):
            part, at = getattr(example, name), f"{path}.{name}"
            require_identity(needs, needs.follow(place, [("attribute", (name,))], at, part), at, part)
    else:
        needs.rely_on(path, example)
        place.require(Note(path, Former(example), covers=True), "is", id(example))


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
            place.require(Note(path, example), "exact", example)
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
        if type(example) in PLAIN_DICTS and contents.are_constants(example):
            require_type(self._needs, place, path, example)
            keys = contents.real_keys(example)
            note = Note(f"{path}.keys()", keys, lambda at, old, now: [Difference(at, old, tuple(now))])
            place.require(note, "dict_keys", keys)
        else:
            self._part(place, ("apply", (_keys,)), f"{path}.keys()", _keys(example), True)

    def _part(self, place: Spot, step: tuple[str, Any], path: str, example: object, is_key: bool) -> None:
        self.value(self._needs.follow(place, [step], path, example), path, example, is_key=is_key)

    def _parts(self, place: Spot, path: str, example: Any, is_key: bool) -> None:
        kind = type(example)
        if kind is list and len(example) > _LONGEST_WITNESSED and contents.are_constants(example):
            contents.require_constant_list(place, path, example)
        elif issubclass(kind, list | tuple):
            place.require(Note(f"len({path})", len(example), of_len), "length", len(example))
            step = "list_item" if issubclass(kind, list) else "tuple_item"
            for index, item in enumerate(example):
                self._part(place, (step, (index,)), f"{path}[{index}]", item, is_key)
        elif issubclass(kind, dict):
            self.keys(place, path, example)
            for index, (key, item) in enumerate(dict.items(example)):
                step_to = ("dict_item", (key,)) if _core.is_constant(key) else ("dict_value_at", (index,))
                self._part(place, step_to, contents.item_path(path, key), item, is_key)
            if issubclass(kind, collections.OrderedDict) and not contents.are_constants(example):
                self._part(place, ("apply", (_stored_keys,)), f"{path}.keys()", _stored_keys(example), True)
        elif issubclass(kind, set | frozenset) and contents.are_constants(example):
            contents.require_members(place, path, example)
        elif issubclass(kind, set | frozenset | collections.deque):
            self._part(place, ("apply", (tuple,)), f"tuple({path})", tuple(example), is_key)
        elif dataclasses.is_dataclass(kind):
            for name in (field.name for field in dataclasses.fields(kind) if hasattr(example, field.name)):
                self._part(place, ("attribute", (name,)), f"{path}.{name}", getattr(example, name), is_key)
        elif kind is types.SimpleNamespace:
            self._part(place, ("instance_dict", ()), f"vars({path})", vars(example), is_key)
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
        if is_mutable_class(type(example)) or type(example).__hash__ is None:
            place.require(note, "predicate", self._needs.callable(_equals, expected))
        else:  # such as a NumPy dtype, which is compared without a call to Python
            place.require(note, "equals", example)
        # A NumPy float or a Decimal can equal one of another sign or precision.
        if issubclass(type(example), numbers.Number):
            self._part(place, ("apply", (repr,)), f"repr({path})", repr(example), False)


def _keys(mapping: Any) -> tuple[object, ...]:
    return tuple(mapping.keys())


def _stored_keys(mapping: Any) -> tuple[object, ...]:
    return tuple(dict.keys(mapping))


def of_len(path: str, old: int, value: Any) -> list[Difference]:
    try:
        return [Difference(path, old, len(value) if len(value) != old else value)]
    except Exception:
        return [Difference(path, old, value)]
