"""Tells by which of its operations the tracer reads a dict: by key, as a set of keys, or in order.

Dynamo keeps a traced dict's contents in the `items` of its variable. In its place the tracer gets a
`WatchedItems`, which passes each operation on, and reports those that depend on more than one key.
"""

from collections.abc import Callable
from typing import Any

Listener = Callable[[bool], None]
"""Called when all of a dict's keys are read, with whether their order shows in the result."""


def _forwarded(name: str, *, in_order: bool | None = None, writes: bool = False) -> Any:
    def method(self: "WatchedItems", *args: Any, **kwargs: Any) -> Any:
        if in_order is not None:
            self.listener(in_order)
        self.is_current &= not writes
        return getattr(self.stored, name)(*args, **kwargs)

    return method


class WatchedItems(dict[Any, Any]):
    """A proxy for a dict that reports reads. It holds a copy too, for code such as `dict.items(proxy)`."""

    stored: dict[Any, Any]
    listener: Listener
    on_get: Callable[[Any, Any], None]
    """Called with the key that `get` was given, and with what it found."""
    is_current: bool
    """Whether the copy still equals `stored`. False after a write."""

    def __new__(cls) -> Any:
        return {}  # Dynamo makes an empty table with `type(items)()`

    @classmethod
    def over(cls, stored: dict[Any, Any], listener: Listener, on_get: Any) -> "WatchedItems":
        watched = dict.__new__(cls)
        dict.update(watched, stored)
        watched.stored, watched.listener, watched.is_current = stored, listener, True
        watched.on_get = on_get
        return watched

    __class__ = property(lambda self: type(self.stored))

    __getitem__, __contains__ = map(_forwarded, ("__getitem__", "__contains__"))
    __setitem__, __delitem__, pop, setdefault, clear, move_to_end = (
        _forwarded(it, writes=True)
        for it in ("__setitem__", "__delitem__", "pop", "setdefault", "clear", "move_to_end")
    )
    __iter__, __reversed__, keys, values, items = (
        _forwarded(it, in_order=True) for it in ("__iter__", "__reversed__", "keys", "values", "items")
    )
    popitem = _forwarded("popitem", in_order=True, writes=True)
    # The order of a copy matters only once the copy is walked.
    __len__, copy = (_forwarded(it, in_order=False) for it in ("__len__", "copy"))

    def get(self, key: Any, default: Any = None) -> Any:
        self.on_get(key, found := self.stored.get(key))
        return default if found is None else found

    def update(self, other: Any = (), /, **more: Any) -> None:
        self.is_current = False
        self.stored.update(other.copy() if type(other) is WatchedItems else other, **more)

    def __bool__(self) -> bool:
        """Report a read only if the dict is empty. Dynamo asks this before reading a key, which it guards."""
        return bool(self.stored) or len(self) > 0
