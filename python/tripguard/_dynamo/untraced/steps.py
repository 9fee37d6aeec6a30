"""The ways from one object to another. None runs code of the user's, other than the hash of a key."""

import array
import collections
import ctypes
import enum
import gc
import os
import sys
import types
import weakref
from typing import Any, Literal

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tripguard import _core
from tripguard._dynamo import operators
from tripguard._objects.lookups import ABSENT, FROZEN_DICTS, instance_dict, lookup, members

Step = Literal[
    "type", "lookup", "dict", "attribute", "key", "index", "item", "call", "viewed", "entries", "copy",
    "contains", "length", "truth", "keys", "names", "contents", "members", "bytes", "version", "identity",
]  # fmt: skip
ANSWERS = frozenset(
    {"contains", "length", "truth", "keys", "names", "contents", "members", "bytes", "version", "identity"}
)
"""These give plain data about an object, and not a part of it."""

_SCALARS = (int, float, complex, str, bytes, bytearray, array.array)
_C_DATA = ctypes.Array.__mro__[1]
added_globals = {"__warningregistry__"}
"""Globals that are not the program's: the one that a warning adds, and each that Dynamo is seen to add."""


class WeakKey(weakref.ref):  # type: ignore[type-arg]
    """Stands for a key that a guard must not keep alive."""


def is_named(value: object) -> bool:
    """Whether it is a constant, or the sort of object that lives as long as its module does."""
    kind = type(value)
    if kind is tuple:
        return all(map(is_named, value))  # type: ignore[call-overload]
    lasting = (type, enum.Enum, types.FunctionType, types.BuiltinFunctionType, types.MethodDescriptorType)
    return _core.is_constant(value) or issubclass(kind, (*lasting, *operators.KINDS))


def builtin_base(value: object) -> Any:
    """The container class whose own methods give its real contents, or None."""
    bases = (collections.OrderedDict, dict, list, tuple, set, frozenset, collections.deque, *FROZEN_DICTS)
    return next((it for it in bases if issubclass(type(value), it)), None)


def is_namespace(value: Any) -> bool:
    """Whether it is the globals of some code."""
    return type(value) is dict and "__builtins__" in value


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy and issubclass(type(value), numpy.ndarray | numpy.generic))


def is_data(value: object) -> bool:
    """Whether all of its state is a string of bytes."""
    return is_array(value) or issubclass(type(value), (*_SCALARS, _C_DATA))


def is_empty(value: object) -> bool:
    """Whether this is how code marks a thing that it has yet to make."""
    return value is ABSENT or value is None or value is False


def is_absent(value: object) -> bool:
    return value is ABSENT


def take(step: Step, key: Any, owner: Any) -> Any:
    """ABSENT where Python would raise an error."""
    try:
        return _take(step, key() if type(key) is WeakKey else key, owner)
    except Exception:
        return ABSENT


def _take(step: Step, key: Any, owner: Any) -> Any:
    match step:
        case "type":
            return type(owner)
        case "lookup":
            return lookup(owner, key)
        case "dict":
            return instance_dict(owner)
        case "attribute":
            return getattr(owner, key)
        case "key":
            return dict.get(owner, key, ABSENT)
        case "names":
            return tuple(it for it in owner if it not in added_globals)
        case "item":
            return owner[key]
        case "viewed":  # the dict behind a view, or behind a class's `__dict__`
            return gc.get_referents(members(owner) if issubclass(type(owner), type) else owner)[0]
        case "call":
            return owner(*key[0], **dict(key[1]))
        case "bytes" if is_array(owner):
            return str(owner.dtype), owner.shape, owner.tobytes()
        case "bytes" if issubclass(type(owner), _C_DATA):
            return bytes(owner)
        case "bytes":
            return next(it for it in _SCALARS if issubclass(type(owner), it)).__repr__(owner)
        case "version" | "identity" if storage_key(owner) != key:
            return "that of another tensor"
        case "identity":
            return id(owner)
        case "version":
            with torch._C.DisableTorchFunction():
                return 0 if owner.is_inference() else owner._version
    base = builtin_base(owner) or type(owner)
    match step:
        case "index":
            return base.__getitem__(owner, key)
        case "contains":
            return base.__contains__(owner, key)
        case "length":
            return base.__len__(owner)
        case "truth":
            return base.__len__(owner) > 0
        case "entries":
            return *base.keys(owner), *base.values(owner)
        case "members":
            return frozenset(base.__iter__(owner))
        case "contents" | "copy" if hasattr(base, "items"):
            return dict(base.items(owner))
        case "contents" if base is tuple:
            return owner
    return tuple(base.__iter__(owner))


def storage_key(tensor: torch.Tensor) -> tuple[StorageWeakRef, int]:
    """It keeps the storage's address from being reused, but does not keep its memory."""
    with torch._C.DisableTorchFunction():
        return StorageWeakRef(tensor.untyped_storage()), int(tensor.storage_offset())


def is_same(step: Step, old: Any, new: Any) -> bool:
    """Whether a step has given the same twice. Some make a new object each time."""
    if old is new or type(old) is not type(new):
        return old is new
    if step in ("contents", "copy", "keys", "entries"):
        olds, news = ([*it, *it.values()] if type(it) is dict else it for it in (old, new))
        return len(olds) == len(news) and all(
            a is b or is_same("key", a, b) for a, b in zip(olds, news, strict=True)
        )
    if type(old) is os.stat_result:  # reading a file moves its time of access
        return all(
            getattr(old, it) == getattr(new, it) for it in ("st_mode", "st_ino", "st_size", "st_mtime_ns")
        )
    if type(old) in (types.MethodType, types.BuiltinMethodType):
        return old.__self__ is new.__self__ and old.__name__ == new.__name__
    if is_array(old) and (step == "item" or not old.shape):  # a part of an array
        return bool(take("bytes", None, old) == take("bytes", None, new))
    return _core.is_constant(old) and bool(_core.Guard("exact", old)(new))
