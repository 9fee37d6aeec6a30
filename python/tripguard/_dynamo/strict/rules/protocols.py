"""`isinstance` against a runtime protocol, as guards on the attributes that decide it.

Python takes microseconds to answer it, and the engine can witness these.
"""

import abc
import inspect
import sys
import typing
from collections.abc import Callable
from typing import Any

from tripguard._engine import guards
from tripguard._objects.lookups import ABSENT, instance_dict, lookup

from ..framework import GuardCursor
from .classes import class_attribute

# From Python 3.12 a protocol runs no property and no `__getattr__` to find a member.
_LOOKS_STATICALLY = sys.version_info >= (3, 12)


def is_protocol(target: type) -> bool:
    module = getattr(type(target).__instancecheck__, "__module__", None)
    return module == "typing" or (module == "typing_extensions" and _LOOKS_STATICALLY)


def members_of(protocol: Any) -> list[str]:
    if not protocol._is_protocol:  # a class that implements one
        return []
    listed = getattr(protocol, "__protocol_attrs__", None)  # from Python 3.12
    return sorted(typing._get_protocol_attrs(protocol) if listed is None else listed)  # type: ignore[attr-defined]


def require_same_answer(
    cursor: GuardCursor, protocol: Any, answer: bool, test: Callable[[object], bool]
) -> bool:
    """Guard the attributes that decide `isinstance`, or return False if they alone cannot tell.

    The caller guards against classes that are registered with the protocol later.
    """
    value, members = cursor.value, members_of(protocol)
    cursor.require_type()
    if not members or abc.ABCMeta.__instancecheck__(protocol, value):
        return True
    if isinstance(value, type):
        return False
    if answer:
        return all(_require_member(cursor, it, callable(getattr(protocol, it, None))) for it in members)
    absent = [it for it in members if inspect.getattr_static(value, it, ABSENT) is ABSENT]
    if (name := next((it for it in absent if not hasattr(value, it)), None)) is None:
        return False
    if _LOOKS_STATICALLY and len(absent) == 1:
        if type(attributes := instance_dict(value)) is dict:
            cursor.instance_dict(attributes).require_absent(name)
    else:  # if it appears, Python is asked: another member may still be missing
        cursor.require(guards.Unflagged(name, test), f"not isinstance({cursor.text}, {protocol.__name__})")
    if _LOOKS_STATICALLY:
        _class_of(cursor).require(guards.TypeLacks(name), f"type({cursor.text}) lacks {name!r}")
    return True


def _class_of(cursor: GuardCursor) -> GuardCursor:
    return cursor.held(type(cursor.value), type(cursor.value).__name__)


def _require_member(cursor: GuardCursor, name: str, is_method: bool) -> bool:
    """Guard that a member stays present, and for a method not None. False if it cannot be guarded."""
    attributes, on_class = instance_dict(cursor.value), lookup(type(cursor.value), name)
    if not _LOOKS_STATICALLY:
        member = cursor.attribute(name)
    elif name in attributes and type(attributes) is dict:
        member = cursor.instance_dict(attributes).item(name, f"{cursor.text}.{name}")
    elif on_class is not ABSENT:
        member = class_attribute(_class_of(cursor), name)
        if is_method and type(attributes) is dict:
            cursor.instance_dict(attributes).require_absent(name)
    else:
        return False
    if is_method:
        member.add("not_none", f"{member.text} is not None")
    else:  # a guard that holds of anything, so that the way to the member has a name
        member.require(guards.IsNot(0), f"{member.text} exists")
    return True
