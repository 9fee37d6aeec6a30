"""Which storages a traced graph writes to, judged from the fake tensors on its nodes."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from tripguard._dynamo.operators import nodes_in

_IN_PLACE_OPERATORS = {
    getattr(operator, name)
    for name in dir(operator)
    if name == "setitem" or (name.startswith("i") and hasattr(torch.Tensor, f"__{name}__"))
} - {operator.index, operator.invert}


def storages(value: object) -> Iterator[int]:
    """The addresses of the storages beneath any tensors in `value`."""
    for tensor in pytree.tree_leaves(value):
        if is_traceable_wrapper_subclass(tensor):
            yield from storages([getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]])
        elif isinstance(tensor, torch.Tensor) and torch._C._has_storage(tensor):
            yield torch._C._storage_id(tensor)


def version(tensor: Any) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def written_storages(module: Any, first_versions: dict[int, int]) -> set[int]:
    """The storages that a graph writes to. `first_versions` has each input storage's version before it."""
    written: set[int] = set()
    for node in nodes_in(module):
        for tensor in _examples(node):
            if isinstance(tensor, torch.Tensor) and (now := version(tensor)):
                written.update(s for s in storages(tensor) if now > first_versions.get(s, now))
        if node.op in ("call_function", "call_method") and (targets := _written_arguments(node)):
            written.update(storages([_examples(target) for target in pytree.tree_leaves(targets)]))
    return written


def _examples(node: object) -> list[Any]:
    value = node.meta.get("example_value") if isinstance(node, torch.fx.Node) else None
    return list(value) if isinstance(value, list | tuple) else [value]


def _written_arguments(node: Any) -> Any:
    """What a node writes to, by its name. Versions miss kernels, running statistics and inference tensors."""
    name = node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")
    name = name.partition(".")[0]
    if name == "triton_kernel_wrapper_mutation":
        return node.kwargs
    if name in ("batch_norm", "instance_norm") and node.target.__module__ == "torch.nn.functional":
        arguments = dict(zip(range(6), node.args, strict=False)) | dict(node.kwargs)
        updates = any(arguments.get(key) for key in (5, "training", "use_input_stats"))
        return [arguments.get(key) for key in (1, 2, "running_mean", "running_var")] if updates else None
    in_place = name[-1:] == "_" and name[-2:] != "__" and name not in ("and_", "or_", "requires_grad_")
    if in_place or name == "__setitem__" or node.target in _IN_PLACE_OPERATORS:
        return node.args[:1]
    return node.kwargs.get("out")
