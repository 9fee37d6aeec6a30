"""Special methods that the trace relied on, or on whose absence: `if config:` relies on no `__bool__`."""

import enum
import functools
import operator
from typing import Any

from torch._dynamo.variables.builtin import BuiltinVariable
from torch._dynamo.variables.user_defined import UserDefinedClassVariable, UserDefinedObjectVariable

from tripguard._objects.lookups import is_mutable

from ..framework import PASS, Patches, assumed, manifest
from .classes import rely_on
from .lookups import object_relies_on

_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_SHIFTS = ("lshift", "rshift")
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")

# Special methods whose absence matters, since Python then falls back on something else.
_OPTIONAL = (
    *("__bool__", "__len__", "__contains__", "__iter__", "__getitem__", "__call__", "__index__"),
    *("__int__", "__float__", "__missing__", "__reversed__", "__format__"),
    *(f"__{form}{name}__" for name in _ARITHMETIC + _SHIFTS for form in ("", "i", "r")),
)
# Special methods that Dynamo really calls, on a value that it takes for a constant.
_OF_CONSTANTS = (*_COMPARISONS, "__hash__", "__bool__", "__str__", "__repr__", "__format__")
_OF_METACLASSES = ("__eq__", "__ne__", "__bool__", "__len__")
_BY_HOOK = {
    manifest.OBJECT_HASH: ("__hash__", "__eq__"),
    manifest.OBJECT_COMPARE: _COMPARISONS,
    manifest.OBJECT_REPR: ("__repr__",),
    manifest.OBJECT_STR: ("__str__", "__repr__"),
}


def install(patches: Patches) -> None:
    for hook in manifest.SLOT_TABLES:
        patches.instead(hook, _slots_of_this_compilation)
    for hook, names in _BY_HOOK.items():
        patches.before(hook, functools.partial(_used, names))
    patches.before(manifest.VALUE_WRAPPED, _wrapped)
    patches.before(manifest.BUILTIN_CALL, _builtin_called)
    patches.before(manifest.BUILTIN_CALLABLE, _asked_if_callable)
    patches.before(manifest.CONTEXT_MANAGER, _made_context_manager)
    # Dynamo keeps each builtin's handler, patched or not.
    BuiltinVariable.call_function_handler_cache.clear()
    patches.on_undo(BuiltinVariable.call_function_handler_cache.clear)


def _wrapped(_builder: Any, value: object) -> None:
    kind = type(value)
    if issubclass(kind, (int, float, complex, str, bytes, enum.Enum)):
        rely_on(kind, *_OF_CONSTANTS, existing=True)
    elif issubclass(kind, dict):
        rely_on(kind, "__missing__", existing=True)
    elif issubclass(kind, type):
        rely_on(kind, *_OF_METACLASSES, existing=True)
    if isinstance(value, enum.EnumType):  # its members may be folded, and never wrapped
        rely_on(value, *_OF_CONSTANTS, existing=True)


def _builtin_called(builtin: Any, _tx: Any, args: Any, _kwargs: Any) -> None:
    subject = args[0].realize() if args and builtin.fn in (repr, str, format, operator.getitem) else None
    if builtin.fn is not operator.getitem and isinstance(subject, UserDefinedObjectVariable):
        object_relies_on(subject, "__repr__", "__str__")
    elif builtin.fn is operator.getitem and isinstance(subject, UserDefinedClassVariable):
        rely_on(subject.value, "__class_getitem__", existing=subject.source is not None)


def _made_context_manager(_variable: Any, cm_obj: object, **_: Any) -> None:
    rely_on(type(cm_obj), "__enter__", "__exit__", existing=False)


def _asked_if_callable(_builtin: Any, _tx: Any, arg: Any) -> None:
    if isinstance(arg, UserDefinedObjectVariable):
        object_relies_on(arg, "__call__")


def _used(names: tuple[str, ...], variable: Any, /, *args: Any, **kwargs: Any) -> None:
    object_relies_on(variable, *names)


def _slots_of_this_compilation(cached: Any, cls: type) -> Any:
    """Cache a class's operators for one compile. Stock's cache lasts, and hides a new one from recompiles."""
    if not is_mutable(cls):
        return PASS
    known, key = assumed().scratch.slot_tables, (cached, id(cls))
    if key not in known:
        known[key] = cls, cached.__wrapped__(cls)
        # Tensors have their own notes, of just the operators that were applied.
        if not hasattr(cls, "__torch_dispatch__"):
            rely_on(cls, *_OPTIONAL, existing=False)
    return known[key][1]
