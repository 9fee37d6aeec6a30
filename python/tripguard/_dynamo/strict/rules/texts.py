"""`str(value)` before PyTorch 2.14, which calls a `__repr__` while tracing and keeps the text."""

from typing import Any

from torch._dynamo.variables.user_defined import UserDefinedClassVariable, UserDefinedObjectVariable

from ..framework import GuardCursor, Label, Patches, assume, manifest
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
        assume(Label("EXACT_VALUE", f"str({args[0].source.name})", kind), args[0].source, _require_text)


def _require_text(cursor: GuardCursor) -> None:
    text = str(cursor.value)
    cursor.require_of_any(lambda value: str(value) == text, f"str({cursor.text}) == {text!r:.200}")
