"""What code reads about a class or function itself: its text, its `dir`, and annotations."""

import types
from typing import Any

from tripguard._objects.lookups import is_mutable

from ..framework import GuardCursor, Label, Patches, assume, manifest, tracer
from . import values


def install(patches: Patches) -> None:
    patches.before(manifest.CLASS_REPR, class_printed)
    patches.before(manifest.CLASS_AS_CONSTANT, _class_folded)
    patches.before([manifest.FUNCTION_GETATTR, manifest.FUNCTION_FIELD], _function_read)
    patches.before(manifest.BUILTIN_CALL, _builtin_called)


def _builtin_called(builtin: Any, tx: Any, args: Any, kwargs: Any) -> None:
    if builtin.fn is dir and len(args) == 1 and (source := args[0].source) is not None:
        listable = type | types.ModuleType | types.FunctionType
        assume(Label("EXACT_VALUE", f"dir({source.name})"), source, _require_names, of=listable)


def class_printed(variable: Any, *_: Any) -> None:
    if (source := variable.source) is not None and is_mutable(variable.value):
        assume(Label("EXACT_VALUE", f"str({source.name})", variable.value), source, _require_name, of=type)


def _class_folded(variable: Any) -> None:
    """Note a class that is being formatted into text, which Dynamo does by taking it as a constant."""
    if (root := tracer()) and root.output.current_tx.current_instruction.opname.startswith(
        ("FORMAT", "CONVERT", "BINARY_OP")
    ):
        class_printed(variable)


def _function_read(variable: Any, tx: Any, name: str) -> None:
    if name == "__annotations__" and (source := variable.source) is not None:
        label = Label("EXACT_VALUE", f"{source.name}.__annotations__")
        assume(label, source, _require_annotations, of=types.FunctionType | types.MethodType)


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
