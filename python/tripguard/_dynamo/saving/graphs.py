"""Saves what a backend has made of a graph: AOTAutograd's own record of it, or else the FX graph itself."""

import contextlib
import copy
import dataclasses
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._dynamo import decorators
from torch._functorch import config as aot_config

from tripguard._dynamo.hooks import closures, manifest
from tripguard._dynamo.plans import planner
from tripguard._dynamo.saving.errors import NotSaveable
from tripguard._dynamo.saving.writing import READER, Call, Writer

_FOR_SAVING = {
    "bundled_autograd_cache": True,  # the record holds the generated code, and not just a key to it
    "force_autograd_cache": True,  # for `aot_eager` too
    "bypass_autograd_cache_key": True,  # and for graphs that AOTAutograd would not cache
    "force_non_lazy_backward_lowering": True,  # the entry is saved whole, at once
    "donated_buffer": False,  # or a backward that is compiled so early could not keep its graph
}
# Only logs read these. One of them lists environment variables.
_LOGGED = ("runnable_graph_str", "inductor_post_grad_graph_str")


@contextlib.contextmanager
def recording() -> Iterator[None]:
    """While this is in force, AOTAutograd keeps a record of each graph that it compiles."""
    with aot_config.patch(_FOR_SAVING):
        yield


def wrapper_made(_wrapper: Any, _compiled_fn: Any, *, runtime_metadata: Any, **_: Any) -> None:
    """Where no buffer was looked at for donation, AOTAutograd would refuse `retain_graph` all the same."""
    if runtime_metadata.bw_donated_idxs is None:
        runtime_metadata.bw_donated_idxs = []


def _record_of(forward: Any) -> bytes:
    record = copy.copy(forward.serialize and forward.serialize())
    if record is None:
        raise NotSaveable("AOTAutograd kept no record of its graph")
    for name in vars(record):
        if name.endswith("_str") and vars(record)[name]:
            setattr(record, name, "")
    for name in ("compiled_fw", "compiled_bw"):
        if half := copy.copy(getattr(record, name)):
            half.result, half.example_inputs = copy.copy(half.result), None
            vars(half.result).update((it, "") for it in _LOGGED if hasattr(half.result, it))
            setattr(record, name, half)
    record.guards_expr = None  # they are among the entry's shape guards
    try:
        return pickle.dumps(record, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise NotSaveable(f"its compiled graph cannot be pickled ({error!s:.200})") from error


def _runtime_function(reader: Any, data: bytes) -> Any:
    from torch._inductor import config
    from torch._inductor.cudagraph_utils import BoxedDeviceIndex
    from torch._inductor.utils import BoxedBool

    with config.patch(getattr(reader.backend, "config", {})):
        record = pickle.loads(data)
        options = {
            "cudagraphs": BoxedBool(config.triton.cudagraphs),
            "boxed_forward_device_index": BoxedDeviceIndex(None),
        }
        return record.wrap_post_compile([], record.sanitized_aot_config, options)


def _disabled(function: Any) -> Any:
    return decorators.disable(function, reason="do not trace Dynamo-compiled graph")


@dataclasses.dataclass
class _NodeAt:
    index: int


def _graph_module(attributes: dict[str, object], rows: list[Any]) -> fx.GraphModule:
    graph = fx.Graph()
    nodes: list[fx.Node] = []
    for operation, target, name, *inputs in rows:
        args, kwargs = fx.node.map_aggregate(
            inputs, lambda it: nodes[it.index] if type(it) is _NodeAt else it
        )
        nodes.append(graph.create_node(operation, target, tuple(args), dict(kwargs), name))
    return fx.GraphModule(attributes, graph)


def _saved_graph(module: fx.GraphModule) -> Call:
    places = {node: _NodeAt(index) for index, node in enumerate(module.graph.nodes)}
    rows = [(it.op, it.target, it.name, *fx.node.map_arg((it.args, it.kwargs), places.get)) for it in places]
    targets = [it.target for it in places if it.op in ("get_attr", "call_module")]
    return Call(_graph_module, {it: fx.graph_module._get_attr(module, it) for it in targets}, rows)


class _Bucket(torch.nn.Module):  # type: ignore[misc]
    """One of the pieces into which Dynamo splits a graph under DDP, so that gradients are sent early."""

    def __init__(self, graph: Any, has_one_result: bool) -> None:
        super().__init__()
        self.graph, self.has_one_result = graph, has_one_result

    def forward(self, *inputs: object) -> Any:
        results = self.graph(*inputs)
        return results[0] if self.has_one_result and isinstance(results, tuple | list) else results


def _forward_of(module: fx.GraphModule) -> Any:
    return module.forward


def special(writer: Writer, value: Any) -> Call | None:
    if id(value) in writer.locations.by_address:
        return None
    if closures.runs(value, manifest.DISABLE_WRAPPER):
        return Call(_disabled, closures.variables(value)["fn"])
    if planner.is_aot_forward(value):
        variable = "runtime_fn" if "runtime_fn" in value.__code__.co_freevars else "compiled_fn"
        return writer.function(value, **{variable: Call(_runtime_function, READER, _record_of(value))})
    if issubclass(type(value), fx.GraphModule):
        return _saved_graph(value)
    if type(value).__name__ == "method" and isinstance(value.__self__, fx.GraphModule):
        return Call(_forward_of, value.__self__)
    if type(value).__qualname__ == "SubmodCompiler.compile_submod.<locals>.WrapperModule":
        return Call(_Bucket, value.submod, value.unwrap_singleton_tuple)
    return None
