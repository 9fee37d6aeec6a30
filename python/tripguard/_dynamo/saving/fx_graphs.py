"""Saves an FX graph node by node. Unpickling a GraphModule would retrace it, and find functions by name."""

import dataclasses
import pickle
import sys
import types
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation

from tripguard._dynamo.operators import LOGGED_NOTES
from tripguard._dynamo.saving import descriptions, reading
from tripguard._dynamo.saving.writing import Call, Writer

_SET_BY_DYNAMO = ("__name__", "torchdynamo_force_dynamic")


@dataclasses.dataclass
class _NodeAt:
    index: int


class _Literal(NamedTuple):
    """A tensor that may be a literal, as in `torch.tensor([1, 2])`. Such a one is saved by value."""

    tensor: Any


class Snapshot(NamedTuple):
    """A graph as plain data. Taking one is quick, and the backend may then rewrite the graph."""

    attributes: dict[str, Any]
    rows: list[Any]
    is_boxed: bool
    meta: dict[str, Any]
    fields: dict[str, Any]

    def build(self, make: Any = fx.GraphModule) -> Any:
        graph = fx.Graph()
        nodes: list[fx.Node] = []
        for operation, target, name, kind, meta, *inputs in self.rows:
            args, kwargs = fx.node.map_aggregate(
                inputs, lambda it: nodes[it.index] if type(it) is _NodeAt else it
            )
            if target is triton_kernel_wrapper_mutation:
                kwargs = {**kwargs, "kernel_idx": kernel_side_table.add_kernel(kwargs["kernel_idx"])}
                kwargs["constant_args_idx"] = kernel_side_table.add_constant_args(
                    dict(kwargs["constant_args_idx"])
                )
            nodes.append(graph.create_node(operation, target, tuple(args), dict(kwargs), name, kind))
            nodes[-1].meta.update(meta)
        if self.is_boxed:
            graph.set_codegen(fx.graph._BoxedCodeGen())
        held = {name: it.build() if type(it) is Snapshot else it for name, it in self.attributes.items()}
        module = make(held, graph)
        module.meta.update(self.meta)
        vars(module).update(self.fields)
        return module


def snapshot(module: fx.GraphModule, *, is_for_a_backend: bool) -> Snapshot:
    places = {node: _NodeAt(index) for index, node in enumerate(module.graph.nodes)}

    def notes(meta: dict[str, Any]) -> dict[str, Any]:
        return {name: it for name, it in meta.items() if name not in LOGGED_NOTES} if is_for_a_backend else {}

    def row(node: fx.Node) -> tuple[object, ...]:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), places.get)
        if node.target is triton_kernel_wrapper_mutation:  # its numbers mean nothing to another process
            kwargs = {**kwargs, "kernel_idx": kernel_side_table.get_kernel(kwargs["kernel_idx"])}
            kwargs["constant_args_idx"] = kernel_side_table.get_constant_args(kwargs["constant_args_idx"])
        kind = node.type if is_for_a_backend else None
        target, name = node.target, node.name
        if node.op == "placeholder" and not is_for_a_backend:  # Dynamo's name for it may spell out a key
            target = name = f"input{places[node].index}"
        return node.op, target, name, kind, notes(node.meta), args, kwargs

    def attribute(name: str) -> object:
        value = fx.graph_module._get_attr(module, name)
        if is_for_a_backend and isinstance(value, fx.GraphModule):
            return snapshot(value, is_for_a_backend=True)
        return (
            _Literal(value) if name.startswith("_tensor_constant") and type(value) is torch.Tensor else value
        )

    held = {it.target: attribute(it.target) for it in places if it.op in ("get_attr", "call_module")}
    is_boxed = isinstance(module.graph._codegen, fx.graph._BoxedCodeGen)
    fields = {name: it for name, it in vars(module).items() if name in _SET_BY_DYNAMO}
    return Snapshot(held, list(map(row, places)), is_boxed, notes(module.meta), fields)


def _is_a(value: object, module: str, name: str) -> bool:
    return type(value) is getattr(sys.modules.get(module), name, None)


def _built(saved: Snapshot) -> Any:
    return saved.build()


def _rebuilt(cls: Any, *arguments: object) -> Any:
    return cls(*arguments)


def _literal(data: bytes) -> Any:
    return pickle.loads(data)


def _autotuned(kernel: Any, configs: list[dict[str, Any]], options: dict[str, Any]) -> Any:
    triton: Any = sys.modules["triton"]
    made = [triton.Config({}) for _ in configs]
    for config, fields in zip(made, configs, strict=True):
        vars(config).update(fields)
    return triton.autotune(made, key=[], **options)(kernel)


def _autotuner(value: Any) -> Call | None:
    """Dynamo wraps a Triton kernel in an autotuner of its own, to pass on options such as `num_warps`."""
    if not _is_a(value, "triton.runtime.autotuner", "Autotuner"):
        return None
    options = {"reset_to_zero": value.reset_to_zero or None, "restore_value": value.restore_value or None}
    return Call(_autotuned, value.fn, [vars(it) for it in value.configs], options)


class _Bucket(torch.nn.Module):  # type: ignore[misc]
    """One of the pieces into which Dynamo splits a graph under DDP, so that gradients are sent early."""

    def __init__(self, graph: Any, has_one_result: bool) -> None:
        super().__init__()
        self.graph, self.has_one_result = graph, has_one_result

    def forward(self, *inputs: object) -> Any:
        results = self.graph(*inputs)
        return results[0] if self.has_one_result and isinstance(results, tuple | list) else results


def _live_mesh(writer: Writer, value: Any) -> Call | None:
    """A DTensor's guard has a copy of its mesh. Only the program's own has this process's groups."""
    if not _is_a(value, "torch.distributed.device_mesh", "DeviceMesh"):
        return None
    known = (it.value for it in list(writer.locations.by_address.values()) if type(it.value) is type(value))
    alike = (it for it in known if it == value and descriptions.describe(it) == descriptions.describe(value))
    return writer.reference(next(alike, value))


def special(writer: Writer, value: Any) -> Call | None:
    if id(value) in writer.locations.by_address:  # the program's own
        return None
    if issubclass(type(value), fx.GraphModule):
        return Call(_built, snapshot(value, is_for_a_backend=False))
    if _is_a(value, "torch._higher_order_ops.invoke_leaf_function", "_LeafCallable"):  # `nonstrict_trace`
        return Call(_rebuilt, type(value), value._fn)
    if type(value) is _Literal:
        is_known = id(value.tensor) in writer.locations.by_address
        return writer.reference(value.tensor) if is_known else Call(_literal, pickle.dumps(value.tensor))
    if type(value) is types.MethodType and isinstance(value.__self__, fx.GraphModule):
        return Call(reading.attribute, value.__self__, "forward")
    if type(value).__qualname__ == "SubmodCompiler.compile_submod.<locals>.WrapperModule":
        return Call(_Bucket, value.submod, value.unwrap_singleton_tuple)
    return _autotuner(value) or _live_mesh(writer, value)
