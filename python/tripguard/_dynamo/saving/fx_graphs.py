"""Saves an FX graph node by node. Unpickling a GraphModule would retrace it, and find functions by name."""

import dataclasses
import pickle
import types
from typing import Any

import torch
from torch import fx

from tripguard._dynamo.saving import reading
from tripguard._dynamo.saving.writing import Call, Writer


@dataclasses.dataclass
class _NodeAt:
    index: int


def _graph_module(attributes: dict[str, object], rows: list[Any], is_boxed: bool) -> fx.GraphModule:
    graph = fx.Graph()
    nodes: list[fx.Node] = []
    for operation, target, name, *inputs in rows:
        args, kwargs = fx.node.map_aggregate(
            inputs, lambda it: nodes[it.index] if type(it) is _NodeAt else it
        )
        nodes.append(graph.create_node(operation, target, tuple(args), dict(kwargs), name))
    if is_boxed:
        graph.set_codegen(fx.graph._BoxedCodeGen())
    return fx.GraphModule(attributes, graph)


def _literal(data: bytes) -> Any:
    return pickle.loads(data)


def _attribute(writer: Writer, module: fx.GraphModule, name: str) -> object:
    """What to save for a graph's attribute. A literal, as in `torch.tensor([1, 2])`, is saved by value."""
    value = fx.graph_module._get_attr(module, name)
    is_literal = name.startswith("_tensor_constant") and id(value) not in writer.locations.by_address
    return Call(_literal, pickle.dumps(value)) if is_literal and type(value) is torch.Tensor else value


def _saved(writer: Writer, module: fx.GraphModule) -> Call:
    places = {node: _NodeAt(index) for index, node in enumerate(module.graph.nodes)}
    rows = [(it.op, it.target, it.name, *fx.node.map_arg((it.args, it.kwargs), places.get)) for it in places]
    targets = [it.target for it in places if it.op in ("get_attr", "call_module")]
    attributes = {it: _attribute(writer, module, it) for it in targets}
    return Call(_graph_module, attributes, rows, isinstance(module.graph._codegen, fx.graph._BoxedCodeGen))


class _Bucket(torch.nn.Module):  # type: ignore[misc]
    """One of the pieces into which Dynamo splits a graph under DDP, so that gradients are sent early."""

    def __init__(self, graph: Any, has_one_result: bool) -> None:
        super().__init__()
        self.graph, self.has_one_result = graph, has_one_result

    def forward(self, *inputs: object) -> Any:
        results = self.graph(*inputs)
        return results[0] if self.has_one_result and isinstance(results, tuple | list) else results


def special(writer: Writer, value: Any) -> Call | None:
    if id(value) in writer.locations.by_address:  # the program's own
        return None
    if issubclass(type(value), fx.GraphModule):
        return _saved(writer, value)
    if type(value) is types.MethodType and isinstance(value.__self__, fx.GraphModule):
        return Call(reading.attribute, value.__self__, "forward")
    if type(value).__qualname__ == "SubmodCompiler.compile_submod.<locals>.WrapperModule":
        return Call(_Bucket, value.submod, value.unwrap_singleton_tuple)
    return None
