"""`OrderedDict.move_to_end`, which leaves alone the dict beneath, whose order stock guards.

PyTorch 2.16 has a guard of its own for this, but only on some of the ways to walk the dict.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from tripguard._engine import guards

from ..framework import GuardCursor, Label, Trace, strict_guard


def make_guards(trace: Trace) -> Iterator[Any]:
    for name, source in {source.name: source for source in trace.output.guard_on_key_order}.items():
        table = trace.value(source)
        is_guarded = trace.stock_guards(source, "ORDERED_DICT_ORDER_MATCH")
        if issubclass(type(table), OrderedDict) and dict.__len__(table) > 1 and not is_guarded:
            yield strict_guard(Label("DICT_ORDER", name), source, None, _require_order)


def _require_order(cursor: GuardCursor) -> None:
    places = {key: index for index, key in enumerate(dict.keys(cursor.value))}
    ordered = guards.Ordered(tuple(places[key] for key in OrderedDict.keys(cursor.value)))
    cursor.require_of_any(ordered.native(), f"{cursor.text} keeps its order")
