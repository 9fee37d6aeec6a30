"""The order of a dict whose copy the code walks, as `{**options}` or `f(**options)` make."""

import collections
from collections.abc import Iterator
from typing import Any

from torch._dynamo.source import DictGetItemSource
from torch._dynamo.variables.lists import TupleVariable

from ..framework import GuardCursor, Label, Trace, assumed, strict_guard
from . import values


def walked(items: dict[Any, Any]) -> None:
    """Note the dicts that a walked dict may be a copy of. Its values keep their sources and their keys."""
    origins: collections.Counter[Any] = collections.Counter()
    for key, value in items.items():
        source: Any = getattr(value, "source", None)
        if type(source) is DictGetItemSource and values.is_plain(source.index):
            origins[source.base] += _constant_key(key.vt) == source.index
    for origin, count in origins.items():
        if count > 1:
            assumed().walked_dicts.add(origin)
    # Where values have been replaced, only the keys tell what this may be a copy of.
    if len(items) > 1 and max(origins.values(), default=0) < len(items):
        assumed().walked_keys.add(frozenset(filter(values.is_plain, (_constant_key(it.vt) for it in items))))


def _constant_key(key: Any) -> object:
    """The constant in a key's variable. A lazy one is left as it is, since realising it would guard it."""
    if type(key) is TupleVariable and key.is_python_constant():
        return key.as_python_constant()
    return vars(key).get("value", key)


def _may_be_copied(table: object, keys: frozenset[object]) -> bool:
    return type(table) is dict and len(table) > 1 and all(values.is_plain(it) and it in keys for it in table)


def make_guards(trace: Trace) -> Iterator[Any]:
    # Stock's guard on the order has no effect on an object's `__dict__`.
    ordered = (it for it in trace.output.guard_on_key_order if getattr(it, "member", None) != "__dict__")
    by_stock = {id(trace.value(source)) for source in ordered}
    walked_dicts = trace.assumed.walked_dicts
    taken_whole = [it.originating_source for it in trace.of_kind("DICT_KEYS_MATCH")]
    taken_whole += trace.assumed.key_sets
    for keys, stack in trace.assumed.walked_keys.items():
        walked_dicts |= {it: stack for it in taken_whole if _may_be_copied(trace.value(it), keys)}
    for source, stack in walked_dicts.items():
        table = trace.value(source)
        is_whole = trace.stock_guards(source, "DICT_KEYS_MATCH") or source in trace.assumed.key_sets
        is_plain = type(table) in (dict, collections.OrderedDict, collections.defaultdict)
        if is_plain and is_whole and id(table) not in by_stock:
            yield strict_guard(Label("DICT_ORDER", source.name), source, stack, _require_keys)


def _require_keys(cursor: GuardCursor) -> None:
    if table := cursor.unordered(cursor.guard.originating_source):
        table.add("mapping_keys", f"list({table.text}) == {list(table.value)}", table.value)
