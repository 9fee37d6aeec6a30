"""The names and namespaces of classes and functions, which PyTorch 2.11 and older fold with no guard."""

from typing import Any

from torch._dynamo.variables.functions import UserFunctionVariable

from tripguard._objects.lookups import is_mutable, members

from ..framework import GuardCursor, Label, Patches, assume, manifest
from . import classes, values

_NAMES = ("__name__", "__qualname__")


def install(patches: Patches) -> None:
    patches.before([manifest.CLASS_GETATTR, manifest.FUNCTION_GETATTR], _read)
    patches.before(manifest.BUILTIN_CALL, _builtin_called)


def _builtin_called(builtin: Any, tx: Any, args: Any, kwargs: Any) -> None:
    """Note `getattr` of a function's name, which Dynamo answers without asking the function's variable."""
    if builtin.fn is getattr and isinstance(args[0], UserFunctionVariable) and args[1].is_python_constant():
        _read(args[0], tx, args[1].as_python_constant())


def _read(variable: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> None:
    if variable.source is None or name not in (*_NAMES, "__dict__"):
        return
    cls = getattr(variable, "value", None)
    if isinstance(cls, type) and not is_mutable(cls):
        return
    if not tx.output.side_effects.is_modified(variable):
        label = Label("EXACT_VALUE", f"{variable.source.name}.{name}")
        assume(label, variable.source, _require, name, of=object if name in _NAMES else type)
    if name == "__dict__" and isinstance(cls, type):
        plain = [key for key, value in members(cls).items() if values.is_plain(value)]
        classes.rely_on(cls, *plain, existing=True, use=classes.Use.FOLDED)


def _require(cursor: GuardCursor, name: str) -> None:
    if name in _NAMES:
        values.require_exact(cursor.attribute(name))
        return
    cursor.step("type_dict", f"{cursor.text}.__dict__", dict(members(cursor.value))).require_length()
