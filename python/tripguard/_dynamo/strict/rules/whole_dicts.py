"""Dicts that the trace took whole, as `[*options]`, `set(options)` and `str(options)` do.

Stock guards a dict's keys only where the code that traces an operation remembers to, and many do not. So
every read of a dict's contents is watched (see `dict_reads`). A read of all its keys counts as a dependency,
unless it is part of an operation whose result is known to show less.
"""

import enum
import functools
import inspect
import operator
import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from torch._dynamo.source import AttrSource
from torch._dynamo.variables import dicts

from tripguard._dynamo.hooks.patches import Function, report_failure

from ..framework import Patches, assumed, manifest, tracer
from . import absent_keys, ordering, set_order
from .dict_reads import WatchedItems


class Shows(enum.Enum):
    """What the result of an operation shows of the dicts that it reads."""

    NOTHING = enum.auto()
    KEYS = enum.auto()
    ORDER = enum.auto()
    NEW_DICTS = enum.auto()
    """The order of the dicts that the traced code made, as they are handed to code that runs eagerly."""


class _Operation(threading.local):
    shows: Shows | None = None
    translator: Any = None
    """The translator that runs the operation. Code inlined meanwhile has another, and is no part of it."""
    measured: Any = None
    """The dict variable whose `len` is running."""


_operation = _Operation()
_SET = vars(dicts).get("SetVariable", ())  # before PyTorch 2.12 it is a dict's variable too

_BY_BUILTIN = dict.fromkeys((isinstance, type, callable, hasattr, id), Shows.NOTHING) | dict.fromkeys(
    (len, bool, set, frozenset, operator.or_), Shows.KEYS
)
_BLIND_TO_ORDER = frozenset({"DICT_MERGE", "DICT_UPDATE", "SET_UPDATE", "COMPARE_OP", "CONTAINS_OP"})


def install(patches: Patches) -> None:
    patches.set(manifest.DICT_ITEMS, property(_read_items, _write_items))
    patches.before(manifest.ATTRIBUTES_ITER, _attributes_walked)
    # Dynamo also makes a closure just to learn its name and file.
    for hook in (*manifest.READS_SHOWING_NOTHING, manifest.CLOSURE_MADE):
        patches.wrap(hook, _operation_that(lambda *_, **__: Shows.NOTHING))
    patches.around(manifest.DICT_LENGTH, _measure)
    for hook in manifest.READS_SHOWING_KEYS:
        patches.wrap(hook, _operation_that(lambda *_, **__: Shows.KEYS))
    patches.wrap(manifest.CLOSURE_AS_CONSTANT, _operation_that(lambda *_, **__: Shows.ORDER))
    patches.wrap(manifest.GRAPH_FINISHED, _operation_that(lambda *_, **__: Shows.NEW_DICTS))
    patches.wrap(manifest.BUILTIN_CALL, _operation_that(_shown_by_builtin))
    patches.wrap(manifest.SEQUENCE_AS_CONSTANT, _operation_that(_measures_only))


def _translator() -> Any:
    return (root := tracer()) and root.output.current_tx


def _shown_now(translator: Any) -> Shows | None:
    return _operation.shows if _operation.translator is translator else None


def _operation_that(shows: Callable[..., Shows | None]) -> Callable[[Function], Function]:
    """Make a wrapper that sets what an operation shows while it runs. If they nest, the outermost decides."""

    def wrap(original: Function) -> Function:
        def operation(*args: Any, **kwargs: Any) -> Any:
            outer, translator = (_operation.shows, _operation.translator), _translator()
            if translator is None or _shown_now(translator):
                return original(*args, **kwargs)
            _operation.shows, _operation.translator = shows(*args, **kwargs), translator
            try:
                return original(*args, **kwargs)
            finally:
                _operation.shows, _operation.translator = outer

        return operation

    return wrap


def _measure(original: Function, variable: Any) -> Any:
    """Dynamo measures ten dicts of hooks for each module that it calls, so this makes no proxy."""
    if not _is_watched(variable):
        return original(variable)
    _read_whole(variable, False, Shows.KEYS)
    _operation.measured = variable
    try:
        return original(variable)
    finally:
        _operation.measured = None


def _measures_only(*_: object) -> Shows | None:
    """NOTHING for a list's truth or length, for which Dynamo makes a constant of it and each dict in it."""
    opname = _translator().current_instruction.opname
    return Shows.NOTHING if _tests_truth(opname) or opname == "GET_LEN" else None


def _tests_truth(opname: str) -> bool:
    return "JUMP" in opname or opname in ("TO_BOOL", "UNARY_NOT")


def _shown_by_builtin(builtin: Any, tx: Any, args: Any, kwargs: Any) -> Shows | None:
    return Shows.KEYS if builtin.fn is sorted and not kwargs else _BY_BUILTIN.get(builtin.fn)


def _write_items(variable: Any, items: Any) -> None:
    vars(variable)["items"] = items.stored if type(items) is WatchedItems else items


def _is_watched(variable: Any) -> bool:
    is_built = "original_items" in vars(variable) and isinstance(vars(variable).get("items"), dict)
    return is_built and type(variable).__name__ != "NNModuleHooksDictVariable"


def _read_items(variable: Any) -> Any:
    if (stored := vars(variable).get("items")) is None:
        raise AttributeError("items")
    if variable is _operation.measured or not _is_watched(variable):
        return stored
    known = assumed().scratch.watched_items
    watched = known.get(id(variable))
    if watched is None or watched.stored is not stored or not watched.is_current:
        listeners = functools.partial(_read_whole, variable), functools.partial(absent_keys.got, variable)
        watched = known[id(variable)] = WatchedItems.over(stored, *listeners)
    return watched


def _read_whole(variable: Any, in_order: bool, shows: Shows | None = None) -> None:
    try:
        if (translator := _translator()) is None:
            return
        if in_order and isinstance(variable, _SET):
            set_order.note_read(variable)
        shown = _shown_now(translator) or shows or _shown_by_instruction(translator, variable)
        if shown is Shows.NEW_DICTS:
            is_seen = variable.source is None and not _is_bound_by_name(variable, translator)
            shown = Shows.ORDER if is_seen else Shows.NOTHING
        if shown is not Shows.NOTHING and variable.source is not None:
            assumed().key_sets.add(variable.source)
        if shown is Shows.ORDER and in_order:
            ordering.walked(vars(variable)["items"])
    except Exception as error:
        report_failure("whole_dicts", error)


def _shown_by_instruction(translator: Any, variable: Any) -> Shows:
    opname, stored = translator.current_instruction.opname, vars(variable)["items"]
    if opname == "GET_LEN":
        # `match` tests that there are enough keys for a pattern. If so, it goes on to look for each one.
        enough = translator.instructions[translator.instruction_pointer].argval
        return Shows.NOTHING if isinstance(enough, int) and len(stored) >= enough else Shows.KEYS
    if _tests_truth(opname):
        return Shows.KEYS
    is_compared_in_order = opname in ("COMPARE_OP", "CONTAINS_OP") and isinstance(stored, OrderedDict)
    return Shows.KEYS if opname in _BLIND_TO_ORDER and not is_compared_in_order else Shows.ORDER


def _is_bound_by_name(keywords: Any, translator: Any) -> bool:
    """Whether the graph breaks at `f(**keywords)`, and `f` has a parameter for each of them."""
    stack = translator.stack
    if translator.current_instruction.opname != "CALL_FUNCTION_EX" or not stack or stack[-1] is not keywords:
        return False
    for callee in (it.realize() for it in stack[-4:-2]):
        function = vars(callee).get("fn") or getattr(vars(callee).get("value"), "forward", None)
        if code := getattr(function, "__code__", None) or getattr(vars(callee).get("code"), "value", None):
            return not code.co_flags & inspect.CO_VARKEYWORDS
    return False


def _attributes_walked(attributes: Any) -> None:
    """Note a walk over an object's `__dict__`, whose keys stock leaves unguarded even in a copy."""
    source, translator = attributes.item.source, _translator()
    if source is not None and (shown := _shown_now(translator)) not in (Shows.NOTHING, Shows.NEW_DICTS):
        assumed().key_sets.add(AttrSource(source, "__dict__"))
        if shown is None and translator and translator.current_instruction.opname not in _BLIND_TO_ORDER:
            assumed().walked_dicts.add(AttrSource(source, "__dict__"))
