"""Two sources that led to one object and now lead to two, or the reverse.

Stock guards the reverse for tensors only, and the former only if both are locals or both globals.
"""

import collections
import enum
import functools
import operator
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import guards as dynamo_guards
from torch._dynamo.source import is_from_local_source, is_from_optimizer_source
from torch._dynamo.variables.lazy import LazyVariableTracker

from ..framework import UNREACHABLE, GuardCursor, Label, Patches, Trace, assumed, manifest, strict_guard
from ..framework.trace import takes_guards
from . import values

_PINNED = type | torch.Tensor | types.ModuleType  # stock guards which objects these are
_MODULE_TABLES = ("._parameters", "._buffers", "._modules", "_hooks", "_with_kwargs", "_always_called")


def install(patches: Patches) -> None:
    for operation, hook in manifest.COMPARISONS.items():
        patches.after(hook, functools.partial(_compared, operation.startswith("is")))
    patches.after(manifest.BUILTIN_CALL, _builtin_called)
    patches.before(manifest.VALUE_REACHED, _reached)
    patches.before(manifest.GRAPH_FINISHED, _finishing)
    patches.before([manifest.OBJECT_HASH, manifest.OBJECT_COMPARE], _searched_for)
    patches.before(manifest.OBJECT_COMPARING_METHOD, _method_called)


def _compared(by_identity: bool, result: Any, tx: Any, args: Any, kwargs: Any) -> None:
    left, right = args
    if left.source is not None and right.source is not None:
        assumed().comparisons.add((left.source, right.source, by_identity))


def _builtin_called(result: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> None:
    if len(args) == 2 and builtin.fn in (operator.is_, operator.is_not):
        _compared(True, result, tx, args, kwargs)


def _method_called(variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> None:
    """Before PyTorch 2.13, a comparison is traced as a call of its method."""
    if name in ("__eq__", "__ne__") and len(args) == 1:
        _searched_for(variable, tx, args[0])


def _searched_for(variable: Any, tx: Any = None, other: Any = None, *args: Any, **kwargs: Any) -> None:
    """An object that has no `__eq__` is found in a set, dict or list by its identity."""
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
            noted[variable.source] = kinds[address], tracked.is_modified(variable)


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
            yield _distinct(type(first), [left, right], stack)
    for (left, right), stack in same.items():
        yield strict_guard(Label("SAME_OBJECT", right.name), left, stack, _require_same, right)
    yield from _groups(trace, _written_objects(trace) | dict(trace.assumed.searched_for.keys()))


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
    if issubclass(kind, _PINNED | types.BuiltinFunctionType | types.MethodType):
        return False
    if isinstance(first, types.FunctionType) and isinstance(second, types.FunctionType):
        return first.__code__ is second.__code__
    if kind not in (list, dict, set) and values.is_plain(first):
        return False
    return by_identity or kind.__eq__ is object.__eq__


def _written_objects(trace: Trace) -> dict[Any, type]:
    """Writes are replayed after the graph, so no object that is read may turn out to be a written one."""
    tracked = trace.assumed.scratch.tracked_objects
    written = {id(kind) for kind, modified in tracked.values() if modified}
    return {source: kind for source, (kind, _) in tracked.items() if id(kind) in written}


def _groups(trace: Trace, kinds: dict[Any, type]) -> Iterator[Any]:
    """Guards that keep objects of one class apart."""
    groups: dict[int, dict[int, Any]] = collections.defaultdict(dict)
    for source, kind in kinds.items():
        if issubclass(kind, _PINNED) or not takes_guards(source):
            continue
        is_internal = is_from_optimizer_source(source) or source.name.endswith(_MODULE_TABLES)
        if not is_internal and type(value := trace.value(source)) is kind:
            groups[id(kind)].setdefault(id(value), source)
    for group in groups.values():
        if len(sources := list(group.values())) > 1:
            yield _distinct(kinds[sources[0]], sources, None)


def _distinct(kind: type, sources: list[Any], stack: Any) -> Any:
    label = Label("DISTINCT_OBJECTS", kind.__name__, kind)
    return strict_guard(label, sources[0], stack, _require_distinct, sources)


def _require_same(cursor: GuardCursor, other: Any) -> None:
    explanation = cursor.explain(f"{cursor.text} is {other.name}")
    dynamo_guards.install_object_aliasing_guard(cursor.manager, cursor.at(other).manager, *explanation)


def _require_distinct(cursor: GuardCursor, sources: list[Any]) -> None:
    # Despite its name, this guard of PyTorch's compares the addresses of any objects.
    places = [place for source in sources if (place := cursor.unordered(source))]
    if len(places) < 2:
        return
    names, managers = [place.text for place in places], [place.manager for place in places]
    explanation = cursor.explain(f"check_no_aliasing({', '.join(names)})")
    dynamo_guards.install_no_tensor_aliasing_guard(managers, names, *explanation)
    vars(cursor.builder.check_fn_manager).setdefault("_tripguard_distinct", {}).update(dict.fromkeys(sources))
