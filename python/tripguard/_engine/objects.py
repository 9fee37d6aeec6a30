"""Reads and compares objects from Python, in the way that the engine's guards do."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tripguard import _core
from tripguard._engine.kinds import ABSENT, Described, Mismatch

Fields = Iterable[tuple[str, Any]]


def is_same(value: object, constant: object) -> bool:
    return value is constant or (_core.is_constant(value) and _core.Guard("exact", constant)(value))


def real_keys(mapping: Any) -> tuple[Any, ...]:
    """A dict's keys in iteration order, ignoring any override in a subclass."""
    base: Any = collections.OrderedDict if issubclass(type(mapping), collections.OrderedDict) else dict
    return tuple(base.keys(mapping))


def _fits(value: object, pattern: object) -> bool:
    """Equality, where a None in a tuple `pattern` matches anything."""
    if type(value) is tuple and type(pattern) is tuple and len(value) == len(pattern):
        return all(wanted is None or wanted == it for it, wanted in zip(value, pattern, strict=True))
    return value == pattern


@dataclasses.dataclass(eq=False)
class SameFields:
    """A function for `guards.Predicate` that can also say which field differs."""

    read: Callable[[Any], Fields]
    expected: tuple[tuple[str, Any], ...]

    def __call__(self, value: object) -> bool:
        now = tuple(self.read(value))
        return now == self.expected or not any(self._changed(dict(now)))

    def _changed(self, now: dict[str, Any]) -> Iterator[tuple[str, object]]:
        return ((name, old) for name, old in self.expected if not _fits(now.get(name, ABSENT), old))

    def mismatches(self, value: object) -> list[Mismatch]:
        try:
            now = dict(self.read(value))
        except Exception:
            return [Mismatch(Described(", ".join(f"{name}={it}" for name, it in self.expected)), value)]
        changed = dict(self._changed(now))
        if changed.keys() & {"device", "layout"}:  # dispatch keys follow from these, and are harder to read
            changed.pop("dispatch_keys", None)
        return [Mismatch(old, now.get(name, ABSENT), f"{{0}}.{name}", name) for name, old in changed.items()]
