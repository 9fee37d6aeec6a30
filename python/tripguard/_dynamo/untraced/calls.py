"""What a call reads, where the callee is not Python that we watch."""

import abc
import builtins
import collections
import contextvars
import functools
import logging
import os
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tripguard._dynamo import operators
from tripguard._dynamo.untraced import outside, steps
from tripguard._dynamo.untraced.accesses import LAYOUT, Accesses
from tripguard._dynamo.untraced.facts import is_held_by_guards
from tripguard._objects import owners
from tripguard._objects.lookups import ABSENT, lookup, mro

Keywords = dict[str, Any]
OnResult = Callable[[Any, bool], object]
"""It gets what an instruction gave, and whether that has an owner other than the stack."""


def _ids(*functions: object) -> frozenset[int]:
    return frozenset(map(id, functions))


def _methods(names: str, *classes: type) -> frozenset[int]:
    return _ids(*(lookup(cls, it) for cls in classes for it in names.split())) - {id(ABSENT)}


_DICTS = (dict, collections.OrderedDict, collections.defaultdict, types.MappingProxyType)
_CONTAINERS = (*_DICTS, list, tuple, set, frozenset, collections.deque)
LOGGING = _ids(print, warnings.warn) | _methods(
    "debug info warning error exception critical log", logging.Logger, logging.LoggerAdapter
) | _ids(logging.debug, logging.info, logging.warning, logging.error, logging.critical)  # fmt: skip
"""What only these are given cannot reach the graph."""
_READ_NOTHING = _ids(type, callable, super, globals, locals, issubclass, abc._abc_instancecheck) | _methods(  # type: ignore[attr-defined]
    "append appendleft add insert clear discard keys values items move_to_end __delitem__", *_CONTAINERS
) | _methods("__new__ __init__", object) | _methods("set reset", contextvars.ContextVar)  # fmt: skip
_READ_AN_ITEM = _methods("__getitem__", *_CONTAINERS) | _methods("get pop setdefault", *_DICTS)
_READ_THE_REST = _methods("extend update", *_CONTAINERS)
_CONTAINS = _methods("__contains__", *_CONTAINERS)
_MEASURE = _ids(len, bool) | _methods("__len__", *_CONTAINERS)
_PASS_ITEMS_ON = _ids(iter, enumerate, zip, reversed, list, tuple, dict) | _methods(
    "__iter__ copy", *_CONTAINERS
)
_BLIND_TO_ORDER = _ids(sorted, min, max, any, all)
_FILES: dict[int, object] = dict.fromkeys(_ids(open, os.open, torch.load), outside.file_contents)
_FILES |= dict.fromkeys(_ids(os.stat, os.lstat, os.access), outside.file_kind)
_FILES |= dict.fromkeys(_ids(os.listdir, os.scandir), outside.folder_contents)
_CACHED = type(functools.cache(id))
# The functions and classes of these modules reach an object only through its special methods.
_PROTOCOL_USERS = ("builtins", "itertools", "math")


def unbound(callee: Any, arguments: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    kind = type(callee)
    if kind is types.MethodType:
        return callee.__func__, (callee.__self__, *arguments)
    if kind in (types.BuiltinMethodType, types.MethodWrapperType):
        for base in mro(type(callee.__self__)):  # `super()` may have passed over a method in Python
            method = vars(base).get(callee.__name__)
            if type(method) in (types.MethodDescriptorType, types.WrapperDescriptorType):
                return method, (callee.__self__, *arguments)
    return callee, arguments


class Calls(Accesses):
    def __init__(self, is_watched: Callable[[types.FunctionType], bool]) -> None:
        super().__init__()
        self._is_watched = is_watched

    def call(self, called: Any, given: Sequence[Any], keywords: Keywords) -> OnResult | None:
        if type(called) is types.BuiltinMethodType and not is_held_by_guards(called.__self__):
            self.read(called, "attribute", "__self__", is_used=False)
        callee, arguments = unbound(called, given)
        kind, everything = type(callee), [*arguments, *keywords.values()]
        if id(callee) in outside.GETTERS and steps.is_named(tuple(everything)):
            self._ask(callee, arguments, keywords)
        elif id(callee) in _FILES and everything:
            self._use_file(callee, *everything[:2], mode=keywords.get("mode"))
        elif kind is functools.partial:
            return self.call(callee.func, (*callee.args, *arguments), callee.keywords | keywords)
        elif kind is _CACHED:
            return self._call_cached(callee, arguments, keywords)
        elif kind is types.FunctionType:
            if not self._is_watched(callee):
                self._hand_to_pytorch(everything)
        elif issubclass(kind, operators.KINDS):
            self.use_operator(callee)
            self.take_whole(*everything)
        elif kind is weakref.ref:
            self.read(callee, "call", ((), ()))
        elif not self._call_known_builtin(callee, *arguments):
            return self._call_other(callee, everything)
        return None

    def _call_known_builtin(self, callee: Any, first: Any = ABSENT, *rest: Any) -> bool:
        address, name = id(callee), getattr(callee, "__name__", "") if _is_from_c(callee) else ""
        is_slot = type(callee) is types.WrapperDescriptorType
        if (callee is getattr or callee is hasattr or (is_slot and name == "__getattribute__")) and rest:
            self.attribute(first, str(rest[0]), is_hooked=not is_slot)
        elif (callee is setattr or (is_slot and name == "__setattr__")) and len(rest) == 2:
            self.store_attribute(first, str(rest[0]), rest[1])
        elif callee is vars and not issubclass(type(first), type):
            self.own_dict(first)
        elif callee is type and rest:
            return False  # it makes a class
        elif callee is type or callee is isinstance:
            self.class_of(first)
            self.take_whole(*rest)
        elif callee is id:
            self.pin(first)
        elif address in _READ_AN_ITEM and rest:
            self.item(first, rest[0])
        elif address in _CONTAINS and rest:
            self.contains(first, rest[0])
        elif address in _MEASURE and not (callee is len and issubclass(type(first), torch.Tensor)):
            self.special(first, "__len__")
            self.measure(first)
        elif address in _READ_THE_REST or address in _PASS_ITEMS_ON:
            self.take_whole(*rest, *[first] * (address in _PASS_ITEMS_ON), is_deep=False)
        elif callee is contextvars.ContextVar.get:
            self.read(self.read(first, "attribute", "get"), "call", ((), ()))
        else:
            is_layout = issubclass(type(first), torch.Tensor) and (name in LAYOUT or callee is len)
            return address in _READ_NOTHING or (is_layout and not self.take_whole(*rest))  # type: ignore[func-returns-value]
        return True

    def _call_other(self, callee: Any, arguments: list[Any]) -> OnResult | None:
        is_class = issubclass(type(callee), type)
        if is_class:
            makers = [self.look_up(callee, it) for it in ("__new__", "__init__")]
            self.special(callee, "__call__")
        else:
            makers = [self.look_up(self.class_of(callee), "__call__")]
        if python := [
            it for it in (getattr(it, "__func__", it) for it in makers) if type(it) is types.FunctionType
        ]:
            if not all(map(self._is_watched, python)):
                self._hand_to_pytorch(arguments if is_class else [callee, *arguments])
            return None
        if _is_from_c(callee):
            self.functions.add(callee.__name__)
        home = getattr(callee, "__objclass__", callee) if is_class or _is_from_c(callee) else None
        # `str.format` and pickling read attributes by name.
        opens = getattr(home, "__module__", None) not in _PROTOCOL_USERS or home in (str, object)
        is_ordered = id(callee) not in _BLIND_TO_ORDER
        self.take_whole(*arguments, *[callee] * (home is None), is_ordered=is_ordered, opens_objects=opens)
        if callee is type or callee is builtins.__build_class__:
            return self.note_made
        # Other C code gives only what it has made, or a part of its arguments.
        has_state = any(id(it) in self.pinned for it in (callee, *arguments[:1]))
        return (
            self._came_from_c
            if has_state or owners.is_users(getattr(home, "__module__", "builtins") or "builtins")
            else None
        )

    def _hand_to_pytorch(self, values: list[Any]) -> None:
        """It may take a record apart, as `tree_map` does. We will see it call what is callable."""
        self.take_whole(*values)
        for value in values:
            if owners.is_users(type(value).__module__) and not callable(value):
                self.take_whole(self.own_dict(value))

    def _call_cached(self, callee: Any, arguments: Sequence[Any], keywords: Keywords) -> OnResult | None:
        """On a hit no Python runs. A guard can make the same call, and so finds the same result."""
        self.open_wrapper(function := self.read(callee, "attribute", "__wrapped__", is_used=False))
        if not owners.is_users(getattr(function, "__module__", None)):
            return None
        key = tuple(arguments), tuple(keywords.items())
        if id(callee) not in self.known or not steps.is_named(key):
            self.take_whole(*key)
            return self._came_from_c
        return lambda result, _: self.open_wrapper(self.read(callee, "call", key, value=result))

    def _came_from_c(self, result: Any, has_other_owners: bool) -> None:
        """An object that C has kept somewhere is older than the call, and may be changed before the next."""
        is_record = type(result) in (dict, list, set, types.SimpleNamespace) or owners.is_users(
            type(result).__module__
        )
        if has_other_owners and is_record and id(result) not in self.known:
            self.add_root(result)

    def note_made(self, made: Any, _has_other_owners: bool = False) -> None:
        self.made[id(made)] = made

    def _ask(self, function: Any, arguments: Sequence[Any], keywords: Keywords | None = None) -> None:
        self.start_at(function)
        self.read(function, "call", (tuple(arguments), tuple((keywords or {}).items())))

    def _use_file(self, callee: Any, path: Any, how: Any = None, *, mode: Any = None) -> None:
        if callee is open:
            is_read = "r" in str(mode or how or "r") or not isinstance(mode or how, str | None)
        else:
            is_read = callee is not os.open or not how & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
        if is_read and issubclass(type(path), str | bytes | os.PathLike):
            self.texts.add(path := os.fsdecode(path))
            self._ask(_FILES[id(callee)], [path])

    def imported(self, name: str, level: int, namespace: dict[str, Any]) -> None:
        """A module that the code imports for the first time is there from then on, like any other setting."""
        package = str(namespace.get("__package__")).rsplit(".", level - 1)[0] if level else ""
        parts = f"{package}.{name}".strip(".").split(".")
        self.start_at(sys.modules)
        for count in range(1, len(parts) + 1):
            self.texts.add(key := ".".join(parts[:count]))
            self.read(sys.modules, "key", key)


def _is_from_c(callee: object) -> bool:
    return type(callee) in (
        types.BuiltinFunctionType,
        types.MethodDescriptorType,
        types.WrapperDescriptorType,
    )
