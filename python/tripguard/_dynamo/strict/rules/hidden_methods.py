"""An attribute of one tensor that hides a method of its class, as quantisation libraries attach."""

from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import VariableTracker

from tripguard._engine import guards
from tripguard._objects.lookups import ABSENT, lookup

from ..framework import (
    PASS,
    GuardCursor,
    Label,
    Patches,
    Trace,
    assumed,
    manifest,
    strict_guard,
    traces_strictly,
)


def install(patches: Patches) -> None:
    patches.instead(manifest.TENSOR_GETATTR, _attribute_read)


def _attribute_read(original: Any, variable: Any, tx: Any, name: str) -> Any:
    """Trace a tensor's own attribute if it hides a method, or else `PASS`. Stock always takes the method."""
    method = lookup(variable.python_type(), name)
    if variable.source is None or method is ABSENT or not callable(method) or name.startswith("__"):
        return PASS
    argument = variable.proxy.node.meta.get("grapharg")
    tensor = argument and argument.example
    if not isinstance(tensor, torch.Tensor) or not traces_strictly(tx):
        return PASS
    # `vars` would give the tensor a dict for good.
    if guards.NoOwnAttribute(name).native()(tensor):
        assumed().tensor_methods.add((variable.source, name))
        return PASS
    if tx.output.side_effects.has_pending_mutation_of_attr(variable, name):
        return PASS
    return VariableTracker.build(tx, vars(tensor)[name], AttrSource(variable.source, name))


def make_guards(trace: Trace) -> Iterator[Any]:
    for (source, name), stack in trace.assumed.tensor_methods.items():
        if isinstance(tensor := trace.value(source), torch.Tensor):
            label = Label("ABSENT_ATTRIBUTE", f"Tensor.{name}", type(tensor))
            yield strict_guard(label, source, stack, _require, name)


def _require(cursor: GuardCursor, name: str) -> None:
    cursor.require(guards.NoOwnAttribute(name), f"{name!r} not in vars({cursor.text})")
