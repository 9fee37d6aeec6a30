"""Finds attributes as Python's own lookup does, but runs no descriptor, `__getattr__` or metaclass."""

import builtins
import contextlib
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any

ABSENT: Any = object()
C_DESCRIPTORS = (
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
)
FROZEN_DICTS: tuple[Any, ...] = (vars(builtins)["frozendict"],) if sys.version_info >= (3, 15) else ()
_LAZY_IMPORT = getattr(types, "LazyImportType", None)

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
    """An object's `__dict__`, or an empty tuple if it has none."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return ()


def finish_import(namespace: dict[str, Any], name: str, module: object = None) -> None:
    """Do the `lazy import` that reading this global, or this attribute of `module`, is about to do.

    Until then the namespace has a placeholder for the value or, if it is a submodule, nothing.
    """
    if _LAZY_IMPORT is None:
        return
    with contextlib.suppress(Exception):  # the read itself will raise it
        if type(namespace.get(name)) is _LAZY_IMPORT:
            eval(name, namespace)
        elif module is not None and f"{namespace['__name__']}.{name}" in vars(sys)["lazy_modules"]:
            types.ModuleType.__getattribute__(module, name)


def is_mutable(kind: type) -> bool:
    """False for a class whose attributes cannot be assigned, such as a builtin."""
    return not kind.__flags__ & (1 << 8)


def is_importable(cls: type) -> bool:
    """Whether the class's module is already imported, and has this class under its qualified name."""
    found: Any = sys.modules.get(str(getattr(cls, "__module__", "")), ABSENT)
    for name in cls.__qualname__.split("."):
        found = (instance_dict(found) or {}).get(name, ABSENT)
    return found is cls
