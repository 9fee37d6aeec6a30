"""Short text for any value, whatever its `repr` does."""

import functools
import itertools
import os
import types
from typing import Any

from tripguard import _core
from tripguard._engine.kinds import Described
from tripguard._torch import pytorch

_BRACKETS: dict[type, Any] = {tuple: "()", list: "[]", set: "{}", dict: "{}"}
_BRACKETS[frozenset] = "frozenset({", "})"


def clipped(text: str, longest: int = 80) -> str:
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def class_name(kind: type) -> str:
    return clipped(vars(type)["__name__"].__get__(kind))


def describe(value: Any) -> object:
    """The value if it is a constant, and else a description with its address. Runs none of its code."""
    kind = type(value)
    if _core.is_constant(value) or kind is Described:
        return value
    if kind in (types.FunctionType, types.BuiltinFunctionType) or issubclass(kind, type):
        noun = "class" if issubclass(kind, type) else "function"
        return Described(f"{noun} {value.__qualname__} at {id(value):#x}")
    return Described(f"{kind.__qualname__} at {id(value):#x}")


def _container(value: Any, depth: int, detailed: bool) -> str:
    shown = (12 if detailed else 6) * (depth > 0)
    text = functools.partial(summary, depth=depth - 1, detailed=detailed)
    if type(value) is dict:
        items = [f"{text(key)}: {text(item)}" for key, item in itertools.islice(value.items(), shown)]
    else:
        items = list(map(text, itertools.islice(value, shown)))
    if len(value) > shown:
        items.append(f"... {len(value):,} in all")
    opening, closing = _BRACKETS.get(type(value), "()")
    return f"{opening}{', '.join(items)}{',' if len(value) == 1 and closing == ')' else ''}{closing}"


def _summary(value: Any, depth: int, detailed: bool) -> str:
    kind: Any = type(value)
    if kind in (str, bytes):
        return repr(value[:121])
    is_short_tuple = issubclass(kind, tuple) and _core.is_constant(value) and not detailed
    if (kind in _BRACKETS and value) or is_short_tuple:
        return _container(value, depth, detailed)
    if pytorch.is_tensor(value):  # its repr would wait for its device
        fields = dict(pytorch.required().metadata(value))
        dtype, shape = fields["dtype"], fields["shape"]
        brief = f"{class_name(kind)}({str(dtype).removeprefix('torch.')}, {list(shape)})"
        return f"<{describe(value)!s}: {dtype} {shape}>" if detailed else brief
    if detailed:  # the repr of a module runs to pages
        return repr(describe(value) if pytorch.is_module(value) or pytorch.is_array(value) else value)
    if kind is Described or issubclass(kind, type):
        return str(value) if kind is Described else class_name(value)
    if kind in (types.FunctionType, types.MethodType, types.CodeType):
        code = getattr(value, "__code__", value)
        return f"{code.co_name} ({os.path.basename(code.co_filename)}:{code.co_firstlineno})"
    if pytorch.is_module(value) or kind.__repr__ is object.__repr__:
        return f"<{class_name(kind)} object>"
    return str.__str__(repr(value))


def summary(value: object, depth: int = 2, *, detailed: bool = False) -> str:
    """A short `repr` that never raises. `detailed` text is longer, and has the addresses of objects."""
    try:
        return clipped(_summary(value, depth, detailed), 120 if detailed else 80)
    except Exception:
        return f"<{class_name(type(value))} object>"


class ObjectNames:
    """Names the class or singleton at an address. Its object may be gone, so the address is never read."""

    @functools.cached_property
    def _known(self) -> dict[int, object]:
        known: dict[int, object] = {id(it): it for it in (None, True, False)}
        pending: list[type] = [object]
        while pending:
            if id(kind := pending.pop()) not in known:
                known[id(kind)] = kind
                pending += type.__subclasses__(kind)
        return known

    def name(self, address: int, otherwise: str) -> str:
        return summary(self._known[address]) if address in self._known else otherwise
