"""A cache whose values are looked up by their guards."""

import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar, final, overload

from tripguard import _core
from tripguard._library.changes import Difference
from tripguard._library.checks import Scope, checked, checked_scope
from tripguard._library.guards import Guards
from tripguard._library.requirements import Requirements

T = TypeVar("T")
D = TypeVar("D")


class _Slot:
    """One cached value. It rebuilds the value's entry whenever the requirements change."""

    def __init__(self, cache: "Cache[Any]", needs: Requirements, value: object) -> None:
        self._cache = weakref.ref(cache)
        self.needs = needs
        self.value = value
        self.entry: _core.Entry | None = None
        needs.listeners.add(self)

    def refresh(self) -> None:
        if (cache := self._cache()) is not None:
            cache._remove(self)
            cache._install(self)


@final
class Cache(Generic[T]):
    """Holds up to `limit` values, and drops the one that has gone unused for longest.

    An entry also goes when a class or an object whose identity it guards is freed.
    """

    def __init__(self, limit: int = 8) -> None:
        if checked(limit, int, "the limit") < 1:
            raise ValueError(f"the limit must be at least 1, not {limit}")
        self._limit = limit
        self._entries = _core.Cache()
        # Both are keyed by the entry's address.
        self._values: dict[int, T] = {}
        self._slots: dict[int, _Slot] = {}
        self._lookup = _core.memo_lookup(self._entries, self._values)

    def __len__(self) -> int:
        return len(self._slots)

    def __repr__(self) -> str:
        return f"<Cache with {len(self)} of {self._limit} entries>"

    @property
    def limit(self) -> int:
        return self._limit

    @overload
    def get(self, locals: Scope) -> T | None: ...
    @overload
    def get(self, locals: Scope, default: D) -> T | D: ...
    def get(self, locals: Scope, default: object = None) -> object:
        """The most recently used value whose guards hold in this scope, or else `default`."""
        return self._lookup(locals, default)

    def add(self, guards: Guards, value: T) -> T:
        """Store the value behind these guards, and return it. The guards' example is not kept."""
        if not isinstance(guards, Guards):
            raise TypeError(f"expected Guards, not {type(guards).__qualname__}")
        self._install(_Slot(self, guards._needs, value))
        for slot in self._in_order()[self._limit :]:
            self._discard(slot)
        return value

    def why_miss(self, locals: Scope) -> list[list[Difference]]:
        """For each entry, the most recently used first, how this scope fails its guards."""
        checked_scope(locals, "locals")
        return [slot.needs.changes(locals) for slot in self._in_order()]

    def clear(self) -> None:
        for slot in self._in_order():
            self._discard(slot)

    def _dispatcher(self, function: Callable[..., object], miss: Callable[..., object]) -> Any:
        return _core.memo_call(self._entries, self._values, function, miss)

    # A weakref callback can re-enter these methods at any allocation, so a lock would not help. Instead, a
    # value is stored for as long as the engine can find its entry, and each removal is idempotent.

    def _in_order(self) -> list[_Slot]:
        slots = (self._slots.get(_core.entry_address(entry)) for entry in self._entries.entries)
        return [slot for slot in slots if slot is not None]

    def _install(self, slot: _Slot) -> None:
        entry = slot.entry = slot.needs.entry()
        if entry is None:
            return
        address = _core.entry_address(entry)
        self._values[address] = slot.value  # type: ignore[assignment]
        self._slots[address] = slot
        self._entries.add(entry)
        if slot.needs.lost or slot.entry is not entry:  # a weakref callback ran meanwhile
            self._drop(entry)

    def _remove(self, slot: _Slot) -> None:
        entry, slot.entry = slot.entry, None
        if entry is not None:
            self._drop(entry)

    def _discard(self, slot: _Slot) -> None:
        slot.needs.listeners.discard(slot)
        self._remove(slot)

    def _drop(self, entry: _core.Entry) -> None:
        entry.retire()
        self._slots.pop(_core.entry_address(entry), None)
        self._values.pop(_core.entry_address(entry), None)
