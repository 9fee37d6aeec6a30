"""Inputs that start to share storage with one that the graph writes to.

Backends turn writes into copies at the end of the graph, and so build in which inputs overlap.
"""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.source import NumpyTensorSource
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from tripguard._dynamo.lowering.relations import Related
from tripguard._engine import relations, steps

from ..framework import (
    GuardCursor,
    Label,
    Patches,
    Trace,
    assumed,
    backend_key,
    manifest,
    strict_guard,
    traces_strictly,
)
from . import graph_writes


def install(patches: Patches) -> None:
    patches.after(manifest.VALUE_REACHED, _wrapped)
    patches.before(manifest.BACKEND_CALLED, _compiling)


def _wrapped(variable: Any, builder: Any, value: object) -> None:
    if not issubclass(type(value), torch.Tensor) or isinstance(builder.source, NumpyTensorSource):
        return
    proxy, inputs = vars(variable).get("proxy"), assumed().scratch.tensor_inputs
    fake = None if proxy is None else proxy.node.meta.get("example_value")
    is_new = id(value) not in inputs
    if is_new and isinstance(fake, torch.Tensor) and not is_traceable_wrapper_subclass(value):
        for storage in graph_writes.storages(fake):
            inputs[id(value)] = builder.source, storage, graph_writes.version(fake)


def _compiling(output: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    inputs = assumed().scratch.tensor_inputs.values()
    if len(inputs) > 1:
        with torch._C.DisableTorchFunction():
            written = graph_writes.written_storages(module, {storage: first for _, storage, first in inputs})
        assumed().written_storages.update(dict.fromkeys(written))
        if written and traces_strictly(output.root_tx):
            _add_sharing_to_key(module)


def _add_sharing_to_key(module: Any) -> None:
    """Add to AOTAutograd's cache key which inputs overlap a written one, since it compiles that in."""
    sharing = collections.defaultdict(list)
    with torch._C.DisableTorchFunction():
        for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
            if isinstance(fake := node.meta.get("example_value"), torch.Tensor):
                for storage in graph_writes.storages(fake):
                    sharing[storage].append((position, fake))
        for storage, group in sharing.items():
            if len(group) > 1 and storage in assumed().written_storages:
                backend_key.add(text := f"one storage: {[(at, it.storage_offset()) for at, it in group]}")
                assumed().backend_key.of_inputs.add(text)


def make_guards(trace: Trace) -> Iterator[Any]:
    written, inputs = trace.assumed.written_storages, trace.assumed.scratch.tensor_inputs.values()
    if not any(storage in written for _, storage, _ in inputs):
        return
    sharing, changed = collections.defaultdict(list), set()
    for source, fake_storage, _ in inputs:
        tensor = trace.value(source)
        if isinstance(tensor, torch.Tensor) and torch._C._has_storage(tensor):
            sharing[torch._C._storage_id(tensor)].append(source)
            if fake_storage in written:
                changed.add(torch._C._storage_id(tensor))
    # Inputs that are only read may share as they like, so they all have the label 0.
    labels: dict[Any, int] = {}
    for number, (storage, group) in enumerate(sharing.items(), start=1):
        labels |= dict.fromkeys(group, number if storage in changed else 0)
        if storage in changed and len(group) > 1:
            yield _same_overlap(trace, group)
    if len(set(labels.values())) > 1:
        label = Label("SEPARATE_STORAGE", "inputs")
        text = "no other input shares storage with one that is written to"
        yield strict_guard(label, None, None, require_apart, labels, text, True)


def _same_overlap(trace: Trace, group: list[Any]) -> Any:
    """The guard for inputs that shared a written storage from the start."""
    label = Label("SEPARATE_STORAGE", group[0].name)
    tensors = [trace.value(source) for source in group]
    if torch._C._dynamo.guards.compute_overlapping_tensors(tensors, symbolic=False):
        layout = _layout(tensors)
        wanted = relations.ByLayout(lambda *now: _layout(now) == layout, False), "inputs overlap as they did"
    else:
        wanted = relations.ByLayout(_do_not_overlap, True), "views of one storage do not overlap"
    return strict_guard(label, None, None, _require_layout, group, *wanted)


def _layout(tensors: Sequence[Any]) -> list[tuple[bool, int]]:
    first = torch._C._storage_id(tensors[0])
    return [(torch._C._storage_id(tensor) == first, tensor.storage_offset()) for tensor in tensors]


def _do_not_overlap(*tensors: Any) -> bool:
    sharing = collections.defaultdict(list)
    for tensor in tensors:
        sharing[torch._C._storage_id(tensor)].append(tensor)
    overlapping = torch._C._dynamo.guards.compute_overlapping_tensors
    return not any(len(group) > 1 and overlapping(group, symbolic=False) for group in sharing.values())


def require_apart(root: GuardCursor, labels: dict[Any, int], text: str, by_storage: bool = False) -> None:
    """Require that two sources lead to one object, or one storage, only if their labels are equal."""
    numbers, address = list(labels.values()), torch._C._storage_id if by_storage else id
    read = root.reader(labels)

    def test(variables: dict[str, Any]) -> bool:
        seen: dict[int, int] = {}
        pairs = zip(read(variables), numbers, strict=True)
        return all(seen.setdefault(address(value), label) == label for value, label in pairs)

    managers, path = [root.at(source).manager for source in labels], (steps.Storage(),) * by_storage
    root.require_last(Related(test, relations.Apart(numbers, by_storage), managers, path), text)


def _require_layout(root: GuardCursor, sources: list[Any], relation: relations.ByLayout, text: str) -> None:
    managers, read = [root.at(source).manager for source in sources], root.reader(sources)
    root.require_last(Related(lambda it: bool(relation.function(*read(it))), relation, managers, ()), text)
