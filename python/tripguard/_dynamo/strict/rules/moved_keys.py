"""`OrderedDict.move_to_end`, which leaves alone the dict beneath, whose order stock guards.

PyTorch 2.16 has a guard of its own for this, but only on some of the ways to walk the dict.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from tripguard._engine import guards

from ..framework import GuardCursor, Label, Reader, Trace, strict_guard


def make_guards(trace: Trace) -> Iterator[Any]:
    for name, source in {source.name: source for source in trace.output.guard_on_key_order}.items():
        table = trace.value(source)
        is_guarded = trace.stock_guards(source, "ORDERED_DICT_ORDER_MATCH")
        if issubclass(type(table), OrderedDict) and dict.__len__(table) > 1 and not is_guarded:
            label = Label("DICT_ORDER", name)
            yield strict_guard(label, source, None, _require_order, trace.reader([source]))


def _require_order(cursor: GuardCursor, read: Reader) -> None:
    places = {key: index for index, key in enumerate(dict.keys(cursor.value))}
    ordered = guards.Ordered(tuple(places[key] for key in OrderedDict.keys(cursor.value)))
    native, condition = ordered.native(), f"{cursor.text} keeps its order"
    if place := cursor.unordered(cursor.guard.originating_source):
        place.require(ordered, condition)
    else:
        cursor.require_last(lambda frame: native(*read(frame)), condition)
