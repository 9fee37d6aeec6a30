"""The way to a value that untraced code can read, and what must stay true of that value."""

import collections
import contextvars
import dataclasses
import functools
import logging
import sys
import types
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch

from tripguard import _core
from tripguard._dynamo import operators
from tripguard._dynamo.strict.framework import GuardCursor
from tripguard._dynamo.strict.rules import classes, values
from tripguard._engine import guards
from tripguard._objects import fingerprints
from tripguard._objects.lookups import ABSENT, lookup

OPERATORS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch.library.CustomOpDef)
FEW_ITEMS = 64
Step = Literal["attribute", "dict", "key", "index", "lookup", "call"]


@dataclasses.dataclass(frozen=True, eq=False)
class Path:
    value: Any
    parent: "Path | None" = None
    """None for a root: a function, class or namespace that a guard can hold by itself."""
    step: Step = "attribute"
    key: Any = None
    depth: int = 0

    def then(self, step: Step, key: object = None) -> "Path":
        return Path(_take(self.value, step, key), self, step, key, self.depth + 1)

    def lineage(self) -> Iterator["Path"]:
        path: Path | None = self
        while path:
            yield path
            path = path.parent

    def __str__(self) -> str:
        if self.parent is None:
            value = self.value
            if isinstance(value, OPERATORS):
                return operators.name_of(value)
            name = value.get("__name__") if type(value) is dict else getattr(value, "__qualname__", None)
            return name if isinstance(name, str) else type(value).__name__
        is_name = self.step in ("attribute", "lookup") or (
            isinstance(self.key, str) and (self.parent.parent is None or self.parent.step == "dict")
        )
        suffix = {"dict": "", "call": "()"}.get(self.step, f".{self.key}" if is_name else f"[{self.key!r}]")
        return f"{self.parent}{suffix}"

    def is_current(self) -> bool:
        """Whether each step still leads to the object that it did."""
        try:
            return all(
                it.parent is None or _is_same(_take(it.parent.value, it.step, it.key), it.value)
                for it in self.lineage()
            )
        except Exception:
            return False

    def cursor(self, root: GuardCursor) -> GuardCursor:
        if self.parent is None:
            return root.held(self.value, str(self))
        parent, text = self.parent.cursor(root), str(self)
        match self.step:
            case "attribute":
                return parent.step("getattr", text, self.value, self.key)
            case "dict":
                return parent.instance_dict(self.value)
            case "lookup":
                return classes.class_attribute(parent, self.key)
            case "call":
                return parent.step("call_function_no_args", text, self.value)
        kind = "dict" if self.step == "key" else "list" if isinstance(parent.value, list) else "tuple"
        return parent.step(f"{kind}_getitem", text, self.value, self.key)


def _is_same(now: object, then: object) -> bool:
    return now is then or (type(now) in (types.BuiltinMethodType, types.MethodType, str) and now == then)


def _take(value: Any, step: Step, key: Any) -> Any:
    match step:
        case "attribute":
            return getattr(value, key)
        case "dict":
            return object.__getattribute__(value, "__dict__")
        case "key":
            return dict.__getitem__(value, key)
        case "index":
            return (list if isinstance(value, list) else tuple).__getitem__(value, key)
        case "lookup":
            return lookup(value, key)
    return value()


def contents(value: Any) -> str | None:
    """As text, all that is in a small object which no step can look into. None for any other."""
    kind, numpy = type(value), sys.modules.get("numpy")
    if numpy and (kind is numpy.ndarray or (issubclass(kind, numpy.generic) and kind.__module__ == "numpy")):
        is_small = value.size <= FEW_ITEMS and not value.dtype.hasobject
        return (
            f"{kind.__name__} {value.dtype.str} {value.shape} {value.tobytes().hex()}" if is_small else None
        )
    if kind is contextvars.ContextVar:
        return None if value in contextvars.copy_context() or " default=" in repr(value) else "unset"
    if kind in (collections.deque, types.MappingProxyType) and len(value) <= FEW_ITEMS:
        items = tuple(value if kind is collections.deque else value.items())
        return f"{kind.__name__} {fingerprints.constant_text(items)}" if _core.is_constant(items) else None
    return None


def _has_contents(expected: str | None, value: object) -> bool:
    return contents(value) == expected


def _name_of(value: Any) -> str | None:
    if type(value) in (set, list) and _core.is_constant(tuple(value)):
        return fingerprints.constant_text(value)
    if isinstance(value, OPERATORS):
        return operators.name_of(value)
    if isinstance(value, logging.Logger | contextvars.ContextVar):
        return value.name
    if type(value) is dict:  # a function's globals, or its defaults
        return value.get("__name__") or fingerprints.name_of(tuple(value.items()))
    return fingerprints.name_of(value.__code__ if type(value) is types.FunctionType else value)


class Fact(NamedTuple):
    path: Path
    claim: Literal["same", "exact", "code", "type", "length", "keys", "lacks", "contents"]
    """`lacks` is of the key or attribute `detail`."""
    detail: Any = None

    def holds(self) -> bool:
        value = self.path.value
        if self.claim == "lacks" and isinstance(value, type):
            holds = lookup(value, self.detail) is ABSENT
        elif self.claim == "lacks":
            holds = self.detail not in value if isinstance(value, dict) else not hasattr(value, self.detail)
        elif self.claim == "contents":
            holds = _has_contents(self.detail, value)
        else:
            holds = self.claim not in ("length", "keys") or len(value) == self.detail
        return holds and self.path.is_current()

    def require(self, root: GuardCursor) -> None:
        cursor = self.path.cursor(root)
        match self.claim:
            case "same":
                cursor.require_same()
            case "exact":
                values.require_exact(cursor)
            case "code":
                cursor.require_code()
            case "type":
                cursor.require_type()
            case "length":
                cursor.require_length()
            case "keys":
                cursor.require(guards.DictKeys(tuple(cursor.value), None), f"{cursor.text} has the same keys")
            case "contents":
                cursor.require(functools.partial(_has_contents, self.detail), f"{cursor.text} is unchanged")
            case _ if isinstance(cursor.value, type):
                cursor.require(guards.TypeLacks(self.detail), f"{cursor.text} has no {self.detail!r}")
            case _ if isinstance(cursor.value, dict):
                cursor.require_absent(self.detail)
            case _:
                cursor.add("no_hasattr", f"not hasattr({cursor.text}, {self.detail!r})", self.detail)

    def text(self) -> str | None:
        """The same in each process where the fact is. None if it is about one object's identity."""
        value = self.path.value
        subject = value.__code__ if self.claim == "code" else type(value) if self.claim == "type" else value
        if self.claim in ("length", "lacks", "keys", "contents"):
            subject = tuple(value) if self.claim == "keys" else self.detail
        name = _name_of(subject)
        return name and f"{self.path} {self.claim} {name}"
