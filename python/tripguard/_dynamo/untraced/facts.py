"""The way to a value that untraced code has read, and what must stay true of that value."""

import dataclasses
import enum
import os
import re
import sys
import threading
import types
from typing import Any, Literal, NamedTuple

import torch

from tripguard import _core
from tripguard._dynamo import inductor, operators
from tripguard._dynamo.untraced.steps import ANSWERS, Step
from tripguard._engine.steps import Spelled
from tripguard._objects import fingerprints
from tripguard._objects.lookups import ABSENT

ENVIRONMENT: dict[Any, Any] = vars(os.environ)["_data"]
LOCKS = (type(threading.Lock()), type(threading.RLock()))

Claim = Literal["nothing", "exact", "type", "layout", "code", "same", "alias"]
"""`layout` is of a tensor. `alias` says that the value is the one that `Fact.other` leads to."""


@dataclasses.dataclass(frozen=True, eq=False)
class Path:
    value: Any
    parent: "Path | None" = None
    step: Step = "attribute"
    key: Any = None
    name: Any = None
    """Of a root, if another process could find it."""
    is_held: bool = False
    """Guards hold the value itself, as they do a class or a module, and need not follow the way to it."""

    def __str__(self) -> str:
        return title(self.value) if self.is_held else self.way()

    def way(self) -> str:
        return f"{self.parent}{self.last_step()}" if self.parent else title(self.value)

    def last_step(self) -> str:
        return _spelled(self.step, self.key, self.is_in_a_namespace())

    def is_in_a_namespace(self) -> bool:
        return bool(self.parent and (self.parent.is_held or self.parent.step == "dict"))


def _spelled(step: Step, key: Any, is_in_a_namespace: bool) -> str:
    """A step as a program would write it."""
    if step in ("attribute", "lookup") or (type(key) is str and step == "key" and is_in_a_namespace):
        return f".{key}"
    if step in ("key", "index", "item", "contains"):
        return f".__contains__({key!r:.80})" if step == "contains" else f"[{key!r:.80}]"
    if step == "call":
        return f"({', '.join(map(repr, key[0])):.80})"
    return {"type": ".__class__", "length": ".__len__()", "version": "._version"}.get(step, "")


class Taken(Spelled):
    """`steps.take` with its step and key. It keeps no text of them, since the key may be a secret."""

    is_in_a_namespace = False

    @property
    def spelling(self) -> str:
        return _spelled(self.args[0], self.args[1], self.is_in_a_namespace)


def title(value: Any) -> str:
    kind = type(value)
    if issubclass(kind, operators.KINDS):
        return operators.name_of(value)
    if kind is dict or issubclass(kind, types.ModuleType):
        if value is ENVIRONMENT or value is sys.modules:
            return "os.environ" if value is ENVIRONMENT else "sys.modules"
        return str((value if isinstance(value, dict) else vars(value)).get("__name__", "globals()"))
    is_named = issubclass(kind, type | types.FunctionType | types.BuiltinFunctionType)
    return str(value.__qualname__ if is_named else kind.__name__)


class Fact(NamedTuple):
    path: Path
    claim: Claim
    other: Path | None = None
    was_empty: bool = False
    """The code has made the value on first use."""
    stack: Any = None
    """Where in the user's code Dynamo was."""

    def fingerprint(self) -> str | None:
        """The same in each process where the fact is true. None if it is about one object's identity."""
        value = self.path.value
        if self.claim in ("nothing", "alias") or value is ABSENT:
            return str(value is ABSENT)
        if self.path.step in ("version", "identity"):
            return None
        if source := inductor.triton_source(value):  # fixed within a process, so no guard reads it
            return fingerprints.digest(source)
        if self.claim == "layout":
            with torch._C.DisableTorchFunction():
                parts = value.dtype, value.device, value.shape, value.stride(), value.requires_grad
            return fingerprints.digest(fingerprints.name_of(type(value)), parts)
        name = (
            _name_of(value, is_data=self.path.step in ANSWERS)
            if self.claim != "type"
            else _name_of(type(value))
        )
        return name and fingerprints.digest(name)


def _name_of(value: Any, *, is_data: bool = False) -> str | None:
    kind = type(value)
    if kind is types.FunctionType:
        return fingerprints.code_digest(value.__code__)
    if issubclass(kind, operators.KINDS):
        return f"{operators.name_of(value)} {vars(value).get('_overloadname')}"
    if issubclass(kind, torch._ops.HigherOrderOperator):
        return str(value.name())
    if kind is dict:  # the contents of a dict, or else the globals of a module
        return fingerprints.constant_text(tuple(value.items())) if is_data else title(value)
    if kind in LOCKS or kind is re.Pattern:
        return repr((value.pattern, value.flags)) if kind is re.Pattern else kind.__name__
    return fingerprints.name_of(value)


def is_held_by_guards(value: object) -> bool:
    """Their attributes are the same for every entry, so guards on them are shared."""
    return issubclass(type(value), (type, types.ModuleType, *operators.KINDS))


def claim_of(value: Any) -> Claim:
    """What code relies on just by having the value. All else that it relies on is a read of its own."""
    kind = type(value)
    if value is ABSENT or (kind not in (tuple, frozenset) and _core.is_constant(value)):
        return "exact"
    if issubclass(kind, torch.Tensor):
        return "layout"
    is_one_of_a_kind = (
        types.FunctionType,
        types.BuiltinFunctionType,
        enum.Enum,
        torch._ops.HigherOrderOperator,
    )
    is_descriptor = kind.__module__ == "builtins" and hasattr(value, "__objclass__")
    if is_held_by_guards(value) or is_descriptor or issubclass(kind, is_one_of_a_kind):
        # A C function that is bound to an object is made anew, and what it reads of that object is a read.
        return "type" if kind is types.BuiltinFunctionType and not fingerprints.name_of(value) else "same"
    return "type"
