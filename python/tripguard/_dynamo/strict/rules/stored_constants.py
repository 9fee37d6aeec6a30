"""Objects that Dynamo takes for constants, and whose fields can be assigned all the same."""

from collections.abc import Iterator
from typing import Any

import torch
from torch._library import opaque_object
from torch.utils import _pytree

from tripguard._objects.lookups import instance_dict

from ..framework import UNREACHABLE, GuardCursor, Label, Patches, Trace, assumed, manifest, strict_guard
from . import classes

_AUTOCAST = ("device", "fast_dtype", "_enabled", "_cache_enabled")


def install(patches: Patches) -> None:
    patches.after(manifest.VALUE_WRAPPED, _wrapped)


def _wrapped(variable: Any, builder: Any, value: object) -> None:
    if issubclass(type(value), torch.autocast):
        assumed().stored_constants.add((builder.source, _AUTOCAST))
    elif type(instance_dict(value)) is dict and (
        type(value) in _pytree.CONSTANT_NODES or _is_value_type(type(value))
    ):
        assumed().stored_constants.add((builder.source, tuple(instance_dict(value))))


def _is_value_type(cls: type) -> bool:
    # PyTorch has renamed it, and logs a warning on each call of the old name.
    names = ("is_opaque_constant_type", "is_opaque_value_type")
    return next((getattr(opaque_object, it)(cls) for it in names if hasattr(opaque_object, it)), False)


def make_guards(trace: Trace) -> Iterator[Any]:
    for (source, names), stack in trace.assumed.stored_constants.items():
        if (value := trace.value(source)) is not UNREACHABLE:
            fields = [it for it in names if it in instance_dict(value)]
            label = Label("EXACT_VALUE", source.name, type(value))
            yield strict_guard(label, source, stack, _require_fields, fields)


def _require_fields(cursor: GuardCursor, names: list[str]) -> None:
    for name in names:
        classes.require_contents(cursor.attribute(name), classes.Use.CONSTANT, {id(cursor.value)})
