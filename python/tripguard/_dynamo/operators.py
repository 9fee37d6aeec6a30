"""PyTorch's operators: their names, the nodes that call them, and how many kernels each has been given."""

from collections.abc import Iterator
from typing import Any

import torch

KINDS = (torch._ops.OpOverload, torch._ops.OpOverloadPacket, torch.library.CustomOpDef)

# The higher-order operators that hold nothing but graphs. Others keep objects in tables of this process's.
OF_GRAPHS = {
    "cond",
    "while_loop",
    "scan",
    "associative_scan",
    "map_impl",
    "flex_attention",
    "invoke_subgraph",
}
OF_GRAPHS |= {"autograd_function_apply", "tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap"}
OF_GRAPHS |= {"wrap_with_autocast", "wrap_with_set_grad_enabled", "hints_wrapper", "out_dtype"}
# Notes on Dynamo's nodes and graphs. The first three follow from the inputs, and only logs read the others.
LOGGED_NOTES = {"example_value", "val", "grapharg", "stack_trace", "nn_module_stack", "source_fn_stack"}
LOGGED_NOTES |= {"creation_timestamp", "from_node", "dynamo_flat_name_to_original_fqn", "backend_id"}

registrations: dict[str, Any] = {"__name__": "registrations"}
"""How often each operator's kernels have changed since a trace first used it. Reports show `__name__`."""


def name_of(operator: Any) -> str:
    """An operator's `namespace::name`, without the overload."""
    is_definition = isinstance(operator, torch.library.CustomOpDef)
    packet = operator._overloadpacket if isinstance(operator, torch._ops.OpOverload) else operator
    return str(operator._qualname if is_definition else packet._qualified_op_name)


def nodes_in(module: Any) -> Iterator[Any]:
    """The nodes of a GraphModule, and of the graphs nested in it."""
    for part in module.modules():
        if isinstance(part, torch.fx.GraphModule):
            yield from part.graph.nodes


def runs_live(compiled: object, module: Any) -> bool:
    """Whether a backend has returned the graph as it is, so that its Python runs on every call."""
    return compiled is module or getattr(compiled, "__self__", None) is module


def is_builtin(operator: Any) -> bool:
    return name_of(operator).startswith(("aten::", "prim::", "prims::"))
