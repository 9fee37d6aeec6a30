"""Methods and operators of `torch.Tensor` and its subclasses, which graphs record by name."""

import operator
from typing import Any

import torch

from ..framework import Patches, assumed, manifest
from .classes import Use, rely_on

_PROTOCOL = ("__torch_function__", "__torch_dispatch__", "__tensor_flatten__", "__tensor_unflatten__")
_MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}


def install(patches: Patches) -> None:
    patches.before([manifest.TENSOR_METHOD, manifest.TENSOR_GETATTR], _attribute_used)
    patches.before([manifest.SUBCLASS_METHOD, manifest.SUBCLASS_GETATTR], _attribute_used)
    patches.after(manifest.TENSOR_INIT, _tensor_made)
    patches.before(manifest.NODE_MADE, _node_made)


def _attribute_used(variable: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> None:
    rely_on(variable.python_type(), name, existing=variable.source is not None, use=Use.OPAQUE)


def _tensor_made(result: None, variable: Any, *args: Any, **kwargs: Any) -> None:
    cls = variable.class_type
    assumed().scratch.tensor_classes[id(cls)] = cls
    if cls is not torch.Tensor:
        rely_on(cls, *_PROTOCOL, existing=variable.source is not None, use=Use.OPAQUE)


def _node_made(tracer: Any, kind: str, target: Any, *args: Any, **kwargs: Any) -> None:
    if kind != "call_function" or type(target) is not type(operator.add) or target.__module__ != "_operator":
        return
    name = target.__name__.rstrip("_")
    names = [f"__{name}__", f"__{_MIRRORED.get(name, 'r' + name)}__"]
    for cls in assumed().scratch.tensor_classes.values():
        rely_on(cls, *(name for name in names if hasattr(cls, name)), existing=False, use=Use.OPAQUE)
