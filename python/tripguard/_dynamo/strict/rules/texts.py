"""`str(value)` before PyTorch 2.14, which calls a `__repr__` while tracing and keeps the text."""

from collections.abc import Iterator
from typing import Any

from torch._dynamo.variables.user_defined import UserDefinedClassVariable, UserDefinedObjectVariable

from ..framework import (
    UNREACHABLE,
    GuardCursor,
    Label,
    Patches,
    Reader,
    Trace,
    assumed,
    manifest,
    strict_guard,
)
from . import reflection


def install(patches: Patches) -> None:
    patches.after(manifest.BUILTIN_CALL, _called)


def _called(result: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> None:
    if builtin.fn is str and len(args) == 1 and isinstance(args[0], UserDefinedClassVariable):
        reflection.class_printed(args[0])
    if builtin.fn is not str or len(args) != 1 or not isinstance(args[0], UserDefinedObjectVariable):
        return
    kind: Any = type(args[0].value)
    # The default text holds an address, which no program relies on.
    if args[0].source is not None and kind.__str__ is object.__str__ and kind.__repr__ is not object.__repr__:
        assumed().printed_objects.add(args[0].source)


def make_guards(trace: Trace) -> Iterator[Any]:
    for source, stack in trace.assumed.printed_objects.items():
        if (value := trace.value(source)) is not UNREACHABLE:
            label = Label("EXACT_VALUE", f"str({source.name})", type(value))
            yield strict_guard(label, source, stack, _require_text, trace.reader([source]))


def _require_text(cursor: GuardCursor, read: Reader) -> None:
    text = str(cursor.value)
    condition = f"str({cursor.text}) == {text!r:.200}"
    if place := cursor.unordered(cursor.guard.originating_source):
        place.require(lambda value: str(value) == text, condition)
    else:
        cursor.require_last(lambda frame: str(*read(frame)) == text, condition)
