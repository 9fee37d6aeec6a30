"""Guards on the constant contents of a container, each with the changes that explain it."""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tripguard import _core
from tripguard._engine.builder import Place
from tripguard._library.changes import ABSENT, Difference, Note, is_same

Spot = Place[Note]
Namer = Callable[[str, Any], str]


def item_path(path: str, key: object) -> str:
    return f"{path}[{key!r}]"


def are_constants(values: Any) -> bool:
    return all(map(_core.is_constant, values))


def real_keys(mapping: Any) -> tuple[Any, ...]:
    """In the order of iteration, whatever a subclass says."""
    base: Any = collections.OrderedDict if issubclass(type(mapping), collections.OrderedDict) else dict
    return tuple(base.keys(mapping))


def require_keys(place: Spot, path: str, keys: tuple[Any, ...], name: Namer = item_path) -> None:
    """A key that is gone is left to the guard on its value, if there is one."""
    place.require(Note(path, (keys, name), _of_keys), "dict_keys", keys)


def _of_keys(path: str, old: tuple[tuple[Any, ...], Namer], value: Any) -> Iterator[Difference]:
    keys, name = old
    now = real_keys(value) if issubclass(type(value), dict) else None
    if now is None or not are_constants(now):
        yield Difference(f"{path}.keys()".removeprefix("."), keys, value if now is None else now)
        return
    known = set(keys)
    added = [key for key in now if key not in known]
    yield from (Difference(name(path, key), ABSENT, dict.__getitem__(value, key)) for key in added)
    present = set(now)
    if not is_same(tuple(it for it in now if it in known), tuple(it for it in keys if it in present)):
        yield Difference(f"{path}.keys()".removeprefix("."), keys, now)


def require_constant_items(place: Spot, path: str, mapping: dict[Any, Any]) -> None:
    """For a dict that is no OrderedDict."""
    keys, values = tuple(dict.keys(mapping)), tuple(dict.values(mapping))
    place.require(Note(path, (keys, values), _of_items), "dict_keys", keys, values)


def _of_items(path: str, old: tuple[tuple[Any, ...], tuple[Any, ...]], value: Any) -> Iterator[Difference]:
    yield from _of_keys(path, (old[0], item_path), value)
    for key, before in zip(*old, strict=True):
        now = dict.get(value, key, ABSENT)
        if now is not before and not is_same(now, before):
            yield Difference(item_path(path, key), before, now)


def require_constant_list(place: Spot, path: str, items: list[Any]) -> None:
    place.require(Note(path, tuple(items), _of_list), "exact", list(items))


def _of_list(path: str, old: Sequence[Any], value: Any) -> Iterator[Difference]:
    if type(value) is not list:
        yield Difference(path, list(old), value)
        return
    for index in range(max(len(old), len(value))):
        before, now = (it[index] if index < len(it) else ABSENT for it in (old, value))
        if now is not before and not is_same(now, before):
            yield Difference(item_path(path, index), before, now)


def require_members(place: Spot, path: str, members: Any) -> None:
    frozen = frozenset(members)
    place.require(Note(path, frozen, lambda at, old, now: [Difference(at, set(old), now)]), "members", frozen)


def of_length(path: str, old: int, value: Any) -> Iterator[Difference]:
    """An item that is gone is left to its own guard."""
    base = list if issubclass(type(value), list) else tuple
    items = list(base.__iter__(value))
    return (Difference(item_path(path, i), ABSENT, items[i]) for i in range(old, len(items)))
