"""Finds the bytecode that looks up the current stream for a graph that has no use for it.

A graph refers to a stream, an event or the like by its index in a table, which a prologue fills on each call.
Where there is an accelerator, PyTorch before 2.16 puts the current stream there for every graph:

    stream = get_current_stream(device)
    store_user_object_weakrefs(stream)

Only a graph that has the index reads the table, and each such graph fills it for itself. So the prologue of
any other graph changes nothing. PyTorch 2.16 leaves it out too.
"""

from typing import Any

import torch
from torch._dynamo.variables.lazy import LazyVariableTracker

from tripguard._dynamo.operators import nodes_in

_TABLE = "torch._dynamo.graph_bytecode_inputs"
# Instructions that only move values between the stack and the prologue's own temporary variables.
_MOVES = ("COPY", "SWAP", "PUSH_NULL", "PRECALL", "LOAD_FAST", "STORE_FAST")


def take_unused_prologue(codegen: Any) -> list[Any]:
    """If all that `codegen` has emitted is such a prologue, remove it and return it."""
    emitted: list[Any] = codegen.get_instructions()
    if not _only_stores_the_stream(emitted) or _has_touched_the_stream(codegen.tx):
        return []
    if _names_a_stream(codegen.tx.output):
        return []
    taken = emitted.copy()
    emitted.clear()
    return taken


def _only_stores_the_stream(instructions: list[Any]) -> bool:
    steps = [it for it in instructions if it.opname not in (*_MOVES, "LOAD_CONST")]
    return [it.argval if it.opname in ("LOAD_GLOBAL", "LOAD_ATTR") else it.opname for it in steps] == [
        *("__import_torch_dot__dynamo_dot_graph_bytecode_inputs", "store_user_object_weakrefs"),
        *("__import_torch_dot__dynamo_dot_utils", "get_current_stream"),
        *("__import_torch", "device"),
        *("CALL", "CALL", "CALL", "POP_TOP"),
    ]


def _has_touched_the_stream(tracer: Any) -> bool:
    """Whether the trace has looked at the current stream. Dynamo's variable for it is lazy until then."""
    match list(getattr(getattr(tracer, "symbolic_stream_state", None), "cur_stream_stack", ())):
        case [stream] if type(stream) is LazyVariableTracker:
            return bool(stream.is_realized())
    return True


def _names_a_stream(output: Any) -> bool:
    """Whether a node has a stream's index, which Dynamo can put in an operator or annotation unobserved."""
    modules = [it for it in output.nn_modules.values() if isinstance(it, torch.fx.GraphModule)]
    return any(_uses_the_table(it) for nodes in (output.graph.nodes, *map(nodes_in, modules)) for it in nodes)


def _uses_the_table(node: Any) -> bool:
    if "stream" in (node.meta.get("custom") or ()):
        return True
    if isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        return str(node.target).startswith("streams.")
    return getattr(node.target, "__module__", None) in (_TABLE, "torch._dynamo.variables.streams")
