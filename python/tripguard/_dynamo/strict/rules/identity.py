"""Two sources that led to one object and now lead to two, or the reverse.

Stock guards the reverse only for tensors that are not parameters, and the former only if both are
locals or both globals.
"""

import enum
import functools
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.source import is_from_local_source, is_from_optimizer_source
from torch._dynamo.variables import TensorVariable
from torch._dynamo.variables.lazy import LazyVariableTracker

from ..framework import UNREACHABLE, GuardCursor, Label, Patches, Trace, assumed, manifest, strict_guard
from ..framework.trace import takes_guards
from . import graph_nodes, storage, values

_PINNED = type | types.ModuleType  # stock guards which objects these are
_MODULE_TABLES = ("._parameters", "._buffers", "._modules", "_hooks", "_with_kwargs", "_always_called")


def install(patches: Patches) -> None:
    for operation, hook in manifest.COMPARISONS.items():
        patches.after(hook, functools.partial(_compared, operation.startswith("is")))
    patches.after(manifest.BUILTIN_CALL, _builtin_called)
    patches.before(manifest.VALUE_REACHED, _reached)
    patches.before(manifest.GRAPH_FINISHED, _finishing)
    patches.before([manifest.OBJECT_HASH, manifest.OBJECT_COMPARE], _searched_for)
    patches.before(manifest.OBJECT_COMPARING_METHOD, _method_called)
    patches.before(manifest.TENSOR_HASH, lambda variable, *_: _tell_apart([variable.as_proxy()]))
    patches.before(manifest.NODE_MADE, _node_made)


def _compared(by_identity: bool, result: Any, tx: Any, args: Any, kwargs: Any) -> None:
    left, right = args
    if by_identity and all(isinstance(it, TensorVariable) for it in args):
        _tell_apart([left.as_proxy(), right.as_proxy()])
    if left.source is not None and right.source is not None:
        assumed().comparisons.add((left.source, right.source, by_identity))


def _tell_apart(arguments: Any) -> None:
    proxies: list[Any] = []
    torch.fx.node.map_aggregate(arguments, proxies.append)
    fakes = (it.node.meta.get("example_value") for it in proxies if isinstance(it, torch.fx.Proxy))
    assumed().scratch.told_apart.update(map(id, fakes))


def _node_made(
    tracer: Any, kind: str, target: Any, args: Any = (), kwargs: Any = None, *_: Any, **__: Any
) -> None:
    """Note the tensors whose identity a node may see, as untraced Python, autograd and `data_ptr` do."""
    if not graph_nodes.is_blind_to_identity(kind, target):
        _tell_apart([args, kwargs])


def _builtin_called(result: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> None:
    if len(args) == 2 and builtin.fn in (operator.is_, operator.is_not):
        _compared(True, result, tx, args, kwargs)


def _method_called(variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> None:
    """Note `==` and `!=` before PyTorch 2.13, which traces a comparison as a call of its method."""
    if name in ("__eq__", "__ne__") and len(args) == 1:
        _searched_for(variable, tx, args[0])


def _searched_for(variable: Any, tx: Any = None, other: Any = None, *args: Any, **kwargs: Any) -> None:
    """Note a hashed or compared object with no `__eq__`: a set, dict or list finds it by its identity."""
    kind: Any = type(variable.value)
    if kind.__eq__ is object.__eq__ and not issubclass(kind, enum.Enum):
        for party in (variable, other):
            if party is not None and party.source is not None:
                assumed().searched_for.add((party.source, kind))


def _reached(builder: Any, value: object) -> None:
    tracked = builder.tx.output.side_effects
    first = tracked[value].source if value in tracked else None
    if first is None or is_from_local_source(first) == is_from_local_source(builder.source):
        return
    if issubclass(type(value), type):
        assumed().callables.add(builder.source)
    else:
        assumed().twins.add((first, builder.source))


def _finishing(output: Any, *args: Any, **kwargs: Any) -> None:
    tracked, noted = output.side_effects, assumed().scratch.tracked_objects
    kinds = {id(value): type(value) for value in tracked.keepalive}
    for address, variable in tracked.id_to_variable.items():
        if type(variable) is not LazyVariableTracker and variable.source is not None and address in kinds:
            kind, matters = kinds[address], tracked.is_modified(variable)
            if issubclass(kind, torch.Tensor) and isinstance(variable, TensorVariable):
                fake = variable.as_proxy().node.meta.get("example_value")
                # `storage.py` keeps apart the ordinary tensors that the graph writes to.
                is_ordinary = kind in (torch.Tensor, torch.nn.Parameter) and variable.layout is torch.strided
                matters = matters or not is_ordinary or id(fake) in assumed().scratch.told_apart
                kind = torch.Tensor
            noted[variable.source] = kind, matters


def make_guards(trace: Trace) -> Iterator[Any]:
    same = {pair: stack for pair, stack in trace.assumed.twins.items() if _matters(trace, *pair)}
    for (left, right, by_identity), stack in trace.assumed.comparisons.items():
        first, second = trace.value(left), trace.value(right)
        if not _is_open(first, second, by_identity) or left.name == right.name:
            continue
        if all(trace.stock_guards(source, "ID_MATCH") for source in (left, right)):
            continue
        if first is second:
            same[left, right] = stack
        else:
            yield _distinct(type(first), {left: 0, right: 1}, stack)
    for (left, right), stack in same.items():
        yield strict_guard(Label("SAME_OBJECT", right.name), left, stack, GuardCursor.require_alias_of, right)
    yield from _groups(trace)


def _matters(trace: Trace, first: Any, second: Any) -> bool:
    """Whether stock leaves `second` unguarded, because it met the object at `first`."""
    value = trace.value(first)
    if is_from_optimizer_source(first) or is_from_optimizer_source(second):
        return False
    return value is not UNREACHABLE and value is trace.value(second)


def _is_open(first: object, second: object, by_identity: bool) -> bool:
    """Whether identity decided a comparison, and stock's guards leave it open."""
    kind = type(first)
    if first is UNREACHABLE or kind is not type(second):
        return False
    if issubclass(kind, _PINNED | torch.Tensor | types.BuiltinFunctionType | types.MethodType):
        return False
    if isinstance(first, types.FunctionType) and isinstance(second, types.FunctionType):
        return first.__code__ is second.__code__
    if kind not in (list, dict, set) and values.is_plain(first):
        return False
    return by_identity or kind.__eq__ is object.__eq__


def _groups(trace: Trace) -> Iterator[Any]:
    """Guards that keep each object that is written to or searched for apart from all others of its class.

    Writes are replayed after the graph, so a read of the same object would miss them. Objects that are only
    read may repeat as they like, so they all have the label 0.
    """
    searched = {source: (kind, True) for source, kind in trace.assumed.searched_for}
    objects = trace.assumed.scratch.tracked_objects | searched
    groups: dict[int, dict[Any, int]] = {id(kind): {} for kind, matters in objects.values() if matters}
    apart = dict.fromkeys(id(trace.value(source)) for source, (_, matters) in objects.items() if matters)
    labels = {address: number for number, address in enumerate(apart, start=1)}
    for source, (kind, _) in objects.items():
        if id(kind) not in groups or issubclass(kind, _PINNED) or not takes_guards(source):
            continue
        is_internal = is_from_optimizer_source(source) or source.name.endswith(_MODULE_TABLES)
        value = trace.value(source)
        # For a global that is assigned, Dynamo tracks a plain `object` that stands for the variable.
        is_real = (
            type(value) is object and value is not UNREACHABLE
            if kind is object
            else issubclass(type(value), kind)
        )
        if not is_internal and is_real:
            groups[id(kind)][source] = labels.get(id(value), 0)
    for group in groups.values():
        if len(set(group.values())) > 1:
            yield _distinct(objects[next(iter(group))][0], group, None)


def _distinct(kind: type, labels: dict[Any, int], stack: Any) -> Any:
    label = Label("DISTINCT_OBJECTS", kind.__name__, kind)
    text = f"no two are one object: {', '.join(it.name for it in labels):.200}"
    return strict_guard(label, None, stack, storage.require_apart, labels, text)
