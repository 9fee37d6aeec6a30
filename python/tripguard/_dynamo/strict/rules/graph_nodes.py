"""What is known of the function that a node calls. Of any that is not listed here, rules expect the worst."""

import functools
import types
from typing import Any

import torch

from tripguard._dynamo import operators
from tripguard._dynamo.untraced.accesses import LAYOUT
from tripguard._dynamo.untraced.frames import is_watched

_CONVERSIONS = "item tolist type float double half bfloat16 int long short bool byte char __getitem__"
_PLAIN_METHODS = LAYOUT.union(_CONVERSIONS.split())
# Dynamo traces the Python that these are given into a graph, or else they launch a kernel on each call.
_WITH_A_GRAPH_OR_KERNEL = """
    cond while_loop map_impl scan associative_scan invoke_subgraph autograd_function_apply flex_attention wrap
    tag_activation_checkpoint wrap_activation_checkpoint wrap_with_autocast wrap_with_set_grad_enabled
    hints_wrapper invoke_quant triton_kernel_wrapper_mutation
"""


def is_blind_to_identity(kind: str, target: Any) -> bool:
    """Whether a node does the same for one tensor that it is given twice as for two equal ones."""
    if kind != "call_function":
        return kind != "call_method" or target in _PLAIN_METHODS or _gives_tensors(target)
    if isinstance(target, torch._ops.HigherOrderOperator):
        return target.name() in _WITH_A_GRAPH_OR_KERNEL.split()
    if isinstance(target, operators.KINDS):
        space, _, name = operators.name_of(target).partition("::")
        return _gives_tensors(name) if space == "aten" else not _is_composite(f"{space}::{name}")
    module = getattr(target, "__module__", None) or "torch"
    if type(target) is types.BuiltinFunctionType and module.partition(".")[0] == "torch":
        return _gives_tensors(target.__name__)
    return module in ("_operator", "builtins", "math", "torch.nn.functional", "torch.functional")


def fits_any_layer(node: Any) -> bool:
    """Whether a node holds nothing of one layer's that has no guard, as a `leaf_function` holds a module."""
    target = node.target
    if isinstance(target, operators.KINDS):  # one that takes only numbers may find a stream by them
        return operators.is_builtin(target) or bool(node.all_input_nodes)
    if node.op != "call_function" or type(target) is types.BuiltinFunctionType:
        return True
    is_guarded = type(target) is types.FunctionType and is_watched(target)
    return is_guarded or is_blind_to_identity(node.op, target)


@functools.cache
def _gives_tensors(name: str) -> bool:
    """Whether an operator of this name computes tensors, or writes values, and leaves metadata alone."""
    schemas = torch._C._jit_get_schemas_for_operator(f"aten::{name.removesuffix('_')}")
    if not any("Tensor" in str(result.type) for it in schemas for result in it.returns):
        return False
    packet = getattr(torch.ops.aten, name, None) if name.endswith("_") else None
    return not packet or all(torch.Tag.inplace_view not in getattr(packet, it).tags for it in packet)


def _is_composite(name: str) -> bool:
    """The backend traces through such a kernel, and it may be Python that tests identity."""
    schemas = torch._C._jit_get_schemas_for_operator(name)
    names = filter(
        torch._C._dispatch_has_kernel, (f"{name}.{it.overload_name}".rstrip(".") for it in schemas)
    )
    return any(
        torch._C._dispatch_has_kernel_for_dispatch_key(it, "CompositeImplicitAutograd") for it in names
    )
