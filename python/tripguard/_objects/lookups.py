"""Finds attributes as Python's own lookup does, but runs no descriptor, `__getattr__` or metaclass."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

ABSENT: Any = object()

# A metaclass can override these two attributes, but not what Python's own lookup goes by.
mro: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
members: Callable[[type], Mapping[str, Any]] = vars(type)["__dict__"].__get__


def lookup(cls: type, name: str) -> Any:
    """What the class or its first base has under this name, or else ABSENT."""
    for base in mro(cls):
        if name in members(base):
            return members(base)[name]
    return ABSENT


def instance_dict(value: object) -> Any:
    """An empty tuple if it has none."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return ()


def is_mutable(kind: type) -> bool:
    """False for a class whose attributes cannot be assigned, such as a builtin."""
    return not kind.__flags__ & (1 << 8)


def by_name(module_name: object, qualified_name: str) -> Any:
    """What a module that is already imported has under this name, or else ABSENT."""
    found: Any = sys.modules.get(str(module_name), ABSENT)
    for name in qualified_name.split("."):
        found = (instance_dict(found) or {}).get(name, ABSENT)
    return found


def is_importable(cls: type) -> bool:
    return by_name(getattr(cls, "__module__", ""), cls.__qualname__) is cls
