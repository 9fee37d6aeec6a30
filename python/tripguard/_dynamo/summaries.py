"""Short text for any value, whatever its `repr` does."""

import itertools
import os
import types
from typing import Any

import torch

_LONGEST = 80
_MOST_ITEMS = 6
_BRACKETS = {tuple: "()", list: "[]", set: "{}", frozenset: "{}", torch.Size: "()", dict: "{}"}


def clipped(text: str, longest: int = _LONGEST) -> str:
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def class_name(kind: type) -> str:
    return clipped(vars(type)["__name__"].__get__(kind))


def _container(value: Any, depth: int) -> str:
    shown = _MOST_ITEMS if depth else 0
    if type(value) is dict:
        pairs = itertools.islice(value.items(), shown)
        items = [f"{summary(key, depth - 1)}: {summary(item, depth - 1)}" for key, item in pairs]
    else:
        items = [summary(item, depth - 1) for item in itertools.islice(value, shown)]
    if len(value) > shown:
        items.append(f"... {len(value):,} in all")
    opening, closing = tuple(_BRACKETS[type(value)])
    return f"{opening}{', '.join(items)}{',' if len(value) == 1 and closing == ')' else ''}{closing}"


def _summary(value: Any, depth: int) -> str:
    kind: Any = type(value)
    if kind in (str, bytes):
        return repr(value[: _LONGEST + 1])
    if kind in _BRACKETS:
        return _container(value, depth)
    if issubclass(kind, torch.Tensor):
        with torch._C.DisableTorchFunction():
            return f"{class_name(kind)}({str(value.dtype).removeprefix('torch.')}, {list(value.shape)})"
    if issubclass(kind, type):
        return class_name(value)
    if kind in (types.FunctionType, types.MethodType):
        return _summary(value.__code__, depth)
    if kind is types.CodeType:
        return f"{value.co_name} ({os.path.basename(value.co_filename)}:{value.co_firstlineno})"
    if issubclass(kind, torch.nn.Module) or kind.__repr__ is object.__repr__:
        return f"<{class_name(kind)} object>"
    return str.__str__(repr(value))


def summary(value: object, depth: int = 2) -> str:
    try:
        return clipped(_summary(value, depth))
    except Exception:
        return f"<{class_name(type(value))} object>"
