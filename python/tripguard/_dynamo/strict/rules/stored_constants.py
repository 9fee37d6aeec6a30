"""Objects that Dynamo takes for constants, and whose fields can be assigned all the same."""

from typing import Any

import torch
from torch._library import opaque_object
from torch.utils import _pytree

from tripguard._objects.lookups import instance_dict

from ..framework import GuardCursor, Label, Patches, assume, manifest
from . import classes

_AUTOCAST = ("device", "fast_dtype", "_enabled", "_cache_enabled")
# PyTorch has renamed it, and logs a warning on each call of the old name.
_is_value_type = getattr(opaque_object, "is_opaque_constant_type", None) or opaque_object.is_opaque_value_type


def install(patches: Patches) -> None:
    patches.after(manifest.VALUE_WRAPPED, _wrapped)


def _wrapped(variable: Any, builder: Any, value: object) -> None:
    if type(instance_dict(value)) is not dict:
        return
    if (
        issubclass(kind := type(value), torch.autocast)
        or kind in _pytree.CONSTANT_NODES
        or _is_value_type(kind)
    ):
        assume(Label("EXACT_VALUE", builder.source.name, kind), builder.source, _require_fields)


def _require_fields(cursor: GuardCursor) -> None:
    for name in instance_dict(cursor.value):
        if name in _AUTOCAST or not issubclass(type(cursor.value), torch.autocast):
            classes.require_contents(cursor.attribute(name), classes.Use.CONSTANT, {id(cursor.value)})
