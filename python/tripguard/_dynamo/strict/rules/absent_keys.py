"""Dict keys that the trace failed to find. Stock guards `in` and `get`, but no caught KeyError."""

import functools
import os
from collections.abc import Iterator
from typing import Any

from torch._dynamo.source import DictGetItemSource

from tripguard._dynamo.untraced.facts import ENVIRONMENT

from ..framework import UNREACHABLE, GuardCursor, Label, Patches, Trace, assumed, manifest, strict_guard
from . import module_hooks, values

_KEYS_VIEW: type = type({}.keys())


def install(patches: Patches) -> None:
    patches.before(manifest.DICT_SUBSCRIPT, _subscripted)
    patches.after(manifest.DICT_PROBE, _probed)
    patches.after(manifest.DICT_CONTAINS, _tested)
    patches.before(manifest.VALUE_WRAPPED, _wrapped)


def _wrapped(builder: Any, value: object) -> None:
    """Note a view of a dict's keys, which older releases guard only by comparing it with itself."""
    if type(value) is _KEYS_VIEW:
        assumed().key_views.add(builder.source)


def got(variable: Any, key: Any, item: Any) -> None:
    """Note what `get` or the like found. From PyTorch 2.16 those bypass the methods patched in `install`."""
    if item is None:
        _tested(False, variable, key.vt)
    elif type(source := item.source) is DictGetItemSource and values.is_plain(source.index):
        assumed().found_keys.add((source.base, source.index, source))


def _subscripted(variable: Any, tx: Any, key: Any) -> None:
    if variable.source is not None:
        _tested(key in variable, variable, key)


def _probed(found: Any, variable: Any, key: Any) -> None:
    _tested(found is not None, variable, key)


def _tested(present: bool, variable: Any, key: Any) -> None:
    if present or variable.source is None or type(variable).__name__ == "NNModuleHooksDictVariable":
        return
    if key.is_python_constant() and values.is_plain(constant := key.as_python_constant()):
        if _is_hashable(constant):
            assumed().absent_keys.add((variable.source, constant))
    else:
        assumed().key_sets.add(variable.source)


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def _label(table: object, key: object) -> Label:
    if table is ENVIRONMENT and type(key) is bytes:
        return Label("ENVIRONMENT", os.fsdecode(key))
    return Label("ABSENT_KEY", repr(key))


def make_guards(trace: Trace) -> Iterator[Any]:
    for (source, key), stack in trace.assumed.absent_keys.items():
        table = trace.value(source)
        if not issubclass(type(table), dict) or dict.__contains__(table, key):
            continue
        stock = trace.stock_guards(source, "DICT_KEYS_MATCH", "DICT_CONTAINS", "DICT_NOT_CONTAINS")
        if not any(getattr(guard.create_fn, "keywords", {}).get("key", key) == key for guard in stock):
            yield strict_guard(_label(table, key), source, stack, GuardCursor.require_absent, key)
    for (source, key, item), stack in trace.assumed.found_keys.items():
        # An item that is only passed on has no guard, and the compiled code fetches it by subscript.
        if not trace.is_guarded(item) and trace.value(item) is not UNREACHABLE:
            present = functools.partial(GuardCursor.require_key, present=True)
            yield strict_guard(_label(trace.value(source), key), source, stack, present, key)
    for source, stack in trace.assumed.key_views.items():
        if trace.stock_guards(source, "EQUALS_MATCH"):
            yield strict_guard(Label("ABSENT_KEY", source.name), source, stack, _require_same_view)
    for source, stack in trace.assumed.key_sets.items():
        is_guarded = module_hooks.covers(trace, source) or trace.stock_guards(source, "DICT_KEYS_MATCH")
        if not is_guarded and issubclass(type(trace.value(source)), dict):
            yield strict_guard(Label("ABSENT_KEY", source.name), source, stack, _require_same_keys)


def _require_same_view(view: GuardCursor) -> None:
    values.require_exact(view.step("lambda", f"list({view.text})", list(view.value), list))


def _require_same_keys(cursor: GuardCursor) -> None:
    keys = list(dict.keys(cursor.value))
    if not all(map(values.is_plain, keys)):
        cursor.builder.DICT_KEYS_MATCH(cursor.guard)
        return
    # Stock's guard spells each key as source text, which fails for `nan` and `inf`.
    cursor.add("dict_length_check", f"len({cursor.text}) == {len(keys)}", len(keys))
    for key in keys:
        cursor.require_key(key, present=True)
