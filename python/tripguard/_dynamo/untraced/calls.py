"""What a call reads, where the callee is not Python that we watch."""

import abc
import builtins
import collections
import contextvars
import functools
import importlib.util
import io
import itertools
import logging
import operator
import os
import queue
import re
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tripguard._dynamo import operators
from tripguard._dynamo.untraced import outside, steps
from tripguard._dynamo.untraced.accesses import LAYOUT, Accesses, is_iterator
from tripguard._dynamo.untraced.facts import claim_of, is_held_by_guards
from tripguard._dynamo.untraced.reads import Use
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
_LOGGING = _ids(print, warnings.warn) | _methods(
    "debug info warning error exception critical log", logging.Logger, logging.LoggerAdapter
) | _ids(logging.debug, logging.info, logging.warning, logging.error, logging.critical)  # fmt: skip
_READ_NOTHING = _ids(type, callable, super, globals, locals, types.SimpleNamespace)
_READ_NOTHING |= _ids(abc._abc_instancecheck)  # type: ignore[attr-defined]
_READ_NOTHING |= _methods(
    "append appendleft insert clear keys values items move_to_end __delitem__", *_CONTAINERS
)
_READ_NOTHING |= _methods("__new__ __init__", object) | _methods("set reset", contextvars.ContextVar)
_READ_AN_ITEM = _methods("__getitem__", *_CONTAINERS) | _methods("get pop setdefault", *_DICTS)
_READ_THE_REST = _methods("extend update", *_CONTAINERS)
_CONTAINS = _methods("__contains__", *_CONTAINERS)
_MEASURE = _ids(len, bool) | _methods("__len__", *_CONTAINERS)
_PASS_ITEMS_ON = _ids(iter, next, enumerate, zip, reversed, list, tuple, dict, collections.OrderedDict)
_PASS_ITEMS_ON |= _ids(itertools.chain, itertools.islice, itertools.product, itertools.zip_longest)
_PASS_ITEMS_ON |= _methods("__iter__ copy", *_CONTAINERS)
_TAKE_PAIRS = _ids(dict, collections.OrderedDict) | _methods("update", *_DICTS)
_COPY_A_DICT = _ids(dict, dict.copy)
_KEEP_A_MEMBER = _methods("add discard", set)
_COMPARE = _ids(set, frozenset, hash) | _methods("index count remove", *_CONTAINERS)
_COMPARE |= _methods("union intersection difference issubset issuperset isdisjoint", set, frozenset)
# These change nothing, and give state that no watched code reads. So a guard calls them again.
_ASKED_AGAIN = _methods("getvalue", io.StringIO, io.BytesIO) | _methods("get", contextvars.ContextVar)
_ASKED_AGAIN |= _methods("initial_seed", torch.Generator) | _methods("qsize empty", queue.SimpleQueue)
_ASKED_AGAIN |= _methods("locked", type(threading.Lock()))
_ASKED_AGAIN |= _methods("getEffectiveLevel isEnabledFor", logging.Logger)
_BLIND_TO_ORDER = _ids(sorted, min, max, any, all)
_FILES: dict[int, object] = dict.fromkeys(_ids(open, os.open, torch.load), outside.file_contents)
_FILES |= {id(it): it for it in (os.stat, os.lstat, os.access, os.readlink)}
_FILES |= dict.fromkeys(_ids(os.listdir, os.scandir), outside.folder_contents)
_CACHED = type(functools.cache(id))
# The functions and classes of these modules reach an object only through its special methods.
_PROTOCOL_USERS = ("builtins", "itertools", "math")
# The C of these modules computes its results from its arguments. PyTorch's settings have guards of their own.
_REPEATABLE = {
    *_PROTOCOL_USERS,
    "torch",
    "types",
    "typing",
    "_typing",
    "_abc",
    "_thread",
    "_weakref",
    "weakref",
}
_REPEATABLE |= {
    "re",
    "_sre",
    "_string",
    "_json",
    "_struct",
    "_bisect",
    "_heapq",
    "_io",
    "_contextvars",
    "None",
}
_REPEATABLE |= {"operator", "_operator", "functools", "_functools", "collections", "_collections"}


def only_logs(callee: Any, keywords: Keywords) -> bool:
    """Whether what it is given cannot reach the graph. Text that is printed to a buffer may be read back."""
    file = keywords.get("file") if callee is print else None
    is_gone = any(file is it for it in (None, sys.stdout, sys.stderr)) or type(file) is io.TextIOWrapper
    return is_gone and id(unbound(callee, ())[0]) in _LOGGING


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
        self.unknown_calls: set[str] = set()
        """The names of the functions in C that may give another process other results, as a clock does."""

    def call(self, called: Any, given: Sequence[Any], keywords: Keywords) -> OnResult | None:
        if type(called) is types.BuiltinMethodType and not is_held_by_guards(called.__self__):
            self.read(called, "attribute", "__self__", is_used=False)
            self.read(called, "attribute", "__name__", is_used=claim_of(called) == "type")
        callee, arguments = unbound(called, given)
        kind, everything = type(callee), [*arguments, *keywords.values()]
        self.handled |= _ids(callee, *everything)
        if callee is min or callee is max:
            self.note_use(Use.BOUNDED, *arguments)
        if id(callee) in outside.GETTERS and steps.is_named(tuple(everything)):
            self._ask(callee, arguments, keywords)
        elif id(callee) in _ASKED_AGAIN and arguments:
            given = () if callee is contextvars.ContextVar.get else tuple(everything[1:])
            self.read(self.read(arguments[0], "attribute", callee.__name__), "call", (given, ()))
        elif callee is type.__subclasses__ and arguments and id(arguments[0]) in self.known:
            self._ask(outside.subclass_names, arguments)
            for it in type.__subclasses__(arguments[0]):
                self.start_at(it)
        elif callee is importlib.import_module and everything:
            name, package, *_ = *map(str, everything), None
            self.imported(name.lstrip("."), len(name) - len(name.lstrip(".")), {"__package__": package})
        elif id(callee) in _FILES and everything:
            return self._use_file(callee, arguments, keywords)
        elif callee is importlib.util.find_spec and steps.is_named(tuple(everything)):
            self.texts.update(everything)
            self._ask(outside.module_origin, arguments, keywords)
        elif (callee is eval or callee is exec) and arguments:
            self._evaluate(arguments[0], keywords.get("locals", arguments[2] if len(arguments) > 2 else None))
        elif id(callee) in _COPY_A_DICT and len(everything) == 1 and steps.is_namespace(everything[0]):
            return lambda copy, _: self.note_copy(copy, everything[0])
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
        elif issubclass(kind, weakref.ref) and lookup(kind, "__call__") is weakref.ref.__call__:
            self.read(callee, "call", ((), ()))
        elif not self._call_known_builtin(callee, *(everything if callee is enumerate else arguments)):
            return self._call_other(callee, everything, keywords.get("key"))
        return None

    def _call_known_builtin(self, callee: Any, first: Any = ABSENT, *rest: Any) -> bool:
        address, name = id(callee), getattr(callee, "__name__", "") if _is_from_c(callee) else ""
        is_slot = type(callee) is types.WrapperDescriptorType
        if (callee is getattr or callee is hasattr or (is_slot and name == "__getattribute__")) and rest:
            self.attribute(first, str(rest[0]), is_hooked=not is_slot)
        elif (callee is setattr or (is_slot and name == "__setattr__")) and len(rest) == 2:
            self.store_attribute(first, str(rest[0]), rest[1])
        elif callee is vars:
            self.own_dict(first)
        elif callee is type and rest:
            return False  # it makes a class
        elif callee is type or callee is isinstance or callee is issubclass:
            kind = self.class_of(first)
            self.take_whole(*rest)
            for target in rest:
                self._test_registry(first if callee is issubclass else kind, target)
        elif callee is id:
            self.pin(first)
        elif address in _KEEP_A_MEMBER:
            self.compare(*rest)
        elif rest and (
            address in _READ_AN_ITEM or (callee is operator.getitem and type(first) in _CONTAINERS)
        ):
            self.item(first, rest[0])
        elif address in _CONTAINS and rest:
            self.contains(first, rest[0])
        elif address in _MEASURE and not (callee is len and issubclass(type(first), torch.Tensor)):
            self.special(first, "__len__")
            self.measure(first)
        elif address in _READ_THE_REST or address in _PASS_ITEMS_ON:
            given = [first] * (address in _PASS_ITEMS_ON) + [*rest] * (callee is not next)
            items = self.take_whole(*given, is_deep=False)
            if address in _TAKE_PAIRS and not any(issubclass(type(it), _DICTS) for it in given):
                self.take_whole(*items, is_deep=False)
        else:
            is_layout = issubclass(type(first), torch.Tensor) and (name in LAYOUT or callee is len)
            self.take_whole(*rest * is_layout)
            return address in _READ_NOTHING or is_layout
        return True

    def _evaluate(self, code: Any, local_names: Any) -> None:
        """For `eval` and `exec`. We will see the code read its globals, but not its locals."""
        if issubclass(type(local_names), dict | types.MappingProxyType):
            names = code.co_names if type(code) is types.CodeType else re.findall(r"\w+", os.fsdecode(code))
            for name in names:
                self.item(local_names, name)

    def _test_registry(self, kind: Any, target: Any) -> None:
        """`register` can make any class a subclass of an abstract one. Nothing undoes that."""
        for it in target if type(target) is tuple else ():
            self._test_registry(kind, it)
        if type(target) is abc.ABCMeta and issubclass(type(kind), type) and not issubclass(kind, target):
            are_older = self.made.keys().isdisjoint(_ids(kind, target))
            if are_older and any(owners.of_class(it) in owners.USERS for it in (kind, target)):
                self._ask(issubclass, (kind, target))

    def _call_other(self, callee: Any, arguments: list[Any], key: Any) -> OnResult | None:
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
        home, takers = _home_of(callee), dict(self.takers)
        module = str(getattr(type(callee) if home is None else home, "__module__", None)).partition(".")[0]
        if module not in _REPEATABLE and callee is not os.fspath:
            self.unknown_calls.add(str(getattr(callee, "__qualname__", type(callee).__name__)))
        is_ordered = id(callee) not in _BLIND_TO_ORDER
        if callee is map and arguments and self._is_seen(arguments[0]):
            self.take_whole(*arguments, is_deep=False)
        elif not is_ordered and self._is_seen(key):
            self.take_whole(*arguments, is_deep=False)
            self.take_whole(key)
        else:
            # A function in C that is handed to another, as to `map`, has the same objects to read.
            functions = [
                callee,
                *(it for it in arguments if _is_from_c(it) or type(it) is operator.methodcaller),
            ]
            names = self._names_asked_by([callee, *arguments])
            self.take_whole(
                *arguments,
                *[callee] * (home is None),
                is_ordered=is_ordered,
                opens_objects=not names and any(map(_opens_objects, functions)),
                compares=id(callee) in _COMPARE,
                names=names,
            )
        if callee is type or callee is builtins.__build_class__:
            return self.note_made
        # Other C code gives only what it has made, or a part of its arguments.
        has_state = any(id(it) in self.pinned for it in (callee, *arguments[:1]))
        may_be_older = has_state or owners.is_users(getattr(home, "__module__", "builtins") or "builtins")

        given = _ids(*arguments)

        def on_result(result: Any, has_other_owners: bool) -> None:
            if is_iterator(result):  # C has yet to call them
                self.called |= given
            else:
                self.takers = takers
            self._came_from_c(result, has_other_owners and may_be_older and id(result) not in given)

        return on_result

    def _is_seen(self, function: Any) -> bool:
        return type(function) is types.FunctionType and self._is_watched(function)

    def _names_asked_by(self, values: list[Any]) -> list[str]:
        """The attributes that C will get, if `getattr` or an `attrgetter` is among these."""
        paths = [path for it in values if type(it) is operator.attrgetter for path in it.__reduce__()[1]]
        if any(it is getattr or it is hasattr for it in values):
            lists = (it for it in values if type(it) in (list, tuple))
            paths += [name for it in lists for name in it if type(name) is str]
        return [name for it in paths for name in it.split(".")]

    def _hand_to_pytorch(self, values: list[Any]) -> None:
        """It may take a record apart, as `tree_map` does. We will see it call what is callable."""
        pending, opened = self.take_whole(*values), set()
        for value in pending:
            if id(value) not in opened and owners.is_users(type(value).__module__) and not callable(value):
                opened.add(id(value))
                pending += self.take_whole(self.own_dict(value))

    def _call_cached(self, callee: Any, arguments: Sequence[Any], keywords: Keywords) -> OnResult | None:
        """On a hit no Python runs. A guard can make the same call, and so finds the same result."""
        self.open_wrapper(function := self.read(callee, "attribute", "__wrapped__", is_used=False))
        if not owners.is_users(getattr(function, "__module__", None)):
            return None
        key = tuple(arguments), tuple(keywords.items())
        self.take_whole(*key)
        if id(callee) not in self.known or not steps.is_named(key):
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

    def _ask(self, function: Any, arguments: Sequence[Any], keywords: Keywords | None = None) -> Any:
        self.start_at(function)
        return self.read(function, "call", (tuple(arguments), tuple((keywords or {}).items())))

    def _use_file(self, callee: Any, arguments: Sequence[Any], keywords: Keywords) -> OnResult | None:
        given = dict(zip(("path", "mode"), arguments, strict=False)) | keywords
        path: Any = next((given[it] for it in ("path", "file", "f") if it in given), None)
        how: Any = given.get("mode") if callee is not os.open else given.get("flags", given.get("mode", 0))
        if callee is open:
            is_read = not isinstance(how, str) or "r" in how or "a+" in how
        else:
            is_read = callee is not os.open or not how & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
        if not is_read or not issubclass(type(path), str | bytes | os.PathLike):
            return None
        self.texts.add(path := os.fsdecode(path))
        question = (
            os.lstat if callee is os.stat and not given.get("follow_symlinks", True) else _FILES[id(callee)]
        )
        answer = self._ask(question, [path, *[how] * (callee is os.access)])
        # Of a file's status, only the fields count that the code goes on to read.
        return (lambda status, _: self.note_copy(status, answer)) if type(answer) is os.stat_result else None

    def imported(self, name: str, level: int, namespace: dict[str, Any]) -> None:
        """A module that the code imports for the first time is there from then on, like any other setting."""
        package = str(namespace.get("__package__")).rsplit(".", level - 1)[0] if level else ""
        parts = f"{package}.{name}".strip(".").split(".")
        self.start_at(sys.modules)
        for count in range(1, len(parts) + 1):
            self.texts.add(key := ".".join(parts[:count]))
            self.read(sys.modules, "key", key)


def _home_of(callee: Any) -> Any:
    is_named = issubclass(type(callee), type) or _is_from_c(callee)
    return getattr(callee, "__objclass__", callee) if is_named else None


def _opens_objects(callee: Any) -> bool:
    """`str.format` and pickling read attributes by name."""
    home = _home_of(unbound(callee, ())[0])
    reads_by_name = home in (str, object, vars, dir, getattr)
    return reads_by_name or getattr(home, "__module__", None) not in _PROTOCOL_USERS


def _is_from_c(callee: object) -> bool:
    return type(callee) in (
        types.BuiltinFunctionType,
        types.MethodDescriptorType,
        types.WrapperDescriptorType,
    )
