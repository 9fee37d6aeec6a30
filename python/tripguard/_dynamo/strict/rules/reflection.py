"""What code reads about a class or function itself: its text, its `dir`, and annotations."""

import types
from collections.abc import Iterator
from typing import Any

from tripguard._objects.lookups import is_mutable

from ..framework import GuardCursor, Label, Patches, Trace, assumed, manifest, strict_guard, tracer
from . import values


def install(patches: Patches) -> None:
    patches.before(manifest.CLASS_REPR, class_printed)
    patches.before(manifest.CLASS_AS_CONSTANT, _class_folded)
    patches.before([manifest.FUNCTION_GETATTR, manifest.FUNCTION_FIELD], _function_read)
    patches.before(manifest.BUILTIN_CALL, _builtin_called)


def _builtin_called(builtin: Any, tx: Any, args: Any, kwargs: Any) -> None:
    if builtin.fn is dir and len(args) == 1 and args[0].source is not None:
        assumed().listed_names.add(args[0].source)


def class_printed(variable: Any, *_: Any) -> None:
    if variable.source is not None and is_mutable(variable.value):
        assumed().printed_classes.add(variable.source)


def _class_folded(variable: Any) -> None:
    """Note a class that is being formatted into text, which Dynamo does by taking it as a constant."""
    if (root := tracer()) and root.output.current_tx.current_instruction.opname.startswith(
        ("FORMAT", "CONVERT", "BINARY_OP")
    ):
        class_printed(variable)


def _function_read(variable: Any, tx: Any, name: str) -> None:
    if name == "__annotations__" and variable.source is not None:
        assumed().annotations.add(variable.source)


def make_guards(trace: Trace) -> Iterator[Any]:
    for source, stack in trace.assumed.printed_classes.items():
        if isinstance(cls := trace.value(source), type):
            yield strict_guard(Label("EXACT_VALUE", f"str({source.name})", cls), source, stack, _require_name)
    for source, stack in trace.assumed.annotations.items():
        if type(getattr(trace.value(source), "__annotations__", None)) is dict:
            label = Label("EXACT_VALUE", f"{source.name}.__annotations__")
            yield strict_guard(label, source, stack, _require_annotations)
    for source, stack in trace.assumed.listed_names.items():
        if isinstance(trace.value(source), type | types.ModuleType | types.FunctionType):
            yield strict_guard(Label("EXACT_VALUE", f"dir({source.name})"), source, stack, _require_names)


def _require_names(owner: GuardCursor) -> None:
    expected = dir(owner.value)
    owner.require(lambda now: dir(now) == expected, f"dir({owner.text}) is unchanged")


def _require_name(cls: GuardCursor) -> None:
    values.require_exact(cls.attribute("__module__"))
    values.require_exact(cls.attribute("__qualname__"))


def _require_annotations(function: GuardCursor) -> None:
    table = function.attribute("__annotations__")
    expected = list(table.value.items())
    table.require(lambda now: list(now.items()) == expected, f"{table.text} is unchanged")
