"""All that a backend sees of a graph, as a value that is equal for equal graphs.

Names are left out, since they come from the sources of the inputs. Each kind of object that a key can hold is
listed here. Any other makes the graph equal to nothing.
"""

import dataclasses
import enum
import functools
import struct
import sys
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import sympy
import torch
from torch import fx
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table, triton_kernel_wrapper_mutation
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from tripguard._dynamo import configs, inductor, operators
from tripguard._objects import owners
from tripguard._objects.lookups import C_DESCRIPTORS

_BY_VALUE = {type(None), type(...), bool, int, str, bytes, range}
_BY_VALUE |= {torch.dtype, torch.device, torch.layout, torch.memory_format}
_BY_IDENTITY = (type, enum.Enum, types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
_BY_IDENTITY += (*C_DESCRIPTORS, *operators.KINDS)  # type: ignore[assignment]
_NOT_COMPILED = {*operators.LOGGED_NOTES, "dynamo_compile_id"}
_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Classes of `torch.distributed`, which may not have been imported.
_PLACEMENTS = "torch.distributed.tensor.placement_types", "Shard", "_StridedShard", "Replicate", "Partial"
_GROUPS = ("torch.distributed.device_mesh", "DeviceMesh"), ("torch.distributed", "ProcessGroup")
# The attributes of an input tensor that AOTAutograd, Inductor or DDP's splitter reads.
_MARKS = ("_dynamo_static_input_type", "_is_inductor_static", "_ddp_ignored", "_is_param", "grad_dtype")


class Unequal(Exception):
    """Nothing could show that another graph is equal to this one."""


class _Same:
    """Equal only to itself, and only while the object lives."""

    __slots__ = ("_address", "_get")

    def __init__(self, value: object) -> None:
        self._address = id(value)
        self._get: Callable[[], object] = (
            weakref.ref(value) if type(value).__weakrefoffset__ else lambda: value
        )

    def __hash__(self) -> int:
        return self._address

    def __eq__(self, other: object) -> bool:
        return type(other) is _Same and self._get() is other._get() is not None


def _classes(module: str, *names: str) -> tuple[type, ...]:
    return tuple(filter(None, (getattr(sys.modules.get(module), it, None) for it in names)))


@functools.cache
def _symbol(number: int, is_integer: bool | None, is_positive: bool | None) -> sympy.Symbol:
    return sympy.Symbol(f"n{number}", integer=is_integer, positive=is_positive)


class Keys:
    """Makes the parts of one graph's key. Raises Unequal."""

    def __init__(self, shape_env: Any) -> None:
        self._env = shape_env
        self._nodes: dict[fx.Node, int] = {}
        self._first: dict[tuple[str, int], int] = {}
        self._bases: dict[int, list[Any]] = {}
        self.symbols: dict[sympy.Symbol, sympy.Symbol] = {}
        """For each of the graph's symbols, one that is named by its order."""

    def of_compile(self, module: Any, inputs: Sequence[Any], backend: Any) -> Hashable:
        with torch._C.DisableTorchFunction():
            fakes = [it.meta.get("example_value") for it in module.graph.find_nodes(op="placeholder")]
            given = tuple(map(self._input, inputs, fakes))
            graph = self._graph(module)
            # Inputs that overlap are compiled as views of their base.
            overlaps = (it for group in self._bases.values() if len(group) > 1 for it in group)
            bases = tuple(it is not None and self._tensor(it, None) for it in list(overlaps))
        return graph, given, bases, self._known_of_symbols(), self._settings(backend), thread_state()

    def _all(self, values: Iterable[object]) -> Hashable:
        return tuple(map(self.of, values))

    def of(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind is fx.Node:
            return self._nodes[value]
        if kind in _BY_VALUE or kind in _classes(*_PLACEMENTS):
            return kind, value
        if kind is float or kind is complex:  # `==` takes -0.0 for 0.0, and no NaN for itself
            return kind, struct.pack("dd", value.real, value.imag)
        if issubclass(kind, tuple | list) and not getattr(value, "__dict__", None):
            return _Same(kind), self._all(value)
        if kind in (dict, fx.immutable_collections.immutable_dict):
            return dict, self._all(value.items())
        if kind in (set, frozenset):
            return kind, frozenset(map(self.of, value))
        if kind is slice:
            return kind, self._all((value.start, value.stop, value.step))
        if kind in _NUMBERS or issubclass(kind, sympy.Basic):
            return kind in _NUMBERS and kind, self._expression(value.node.expr if kind in _NUMBERS else value)
        if issubclass(kind, (*_BY_IDENTITY, *(it for home in _GROUPS for it in _classes(*home)))):
            return _Same(value)
        if issubclass(kind, torch._ops.HigherOrderOperator) and value.name() in operators.OF_GRAPHS:
            return _Same(value)
        if kind is functools.partial:
            return kind, self._all((value.func, value.args, value.keywords))
        if dataclasses.is_dataclass(kind):
            fields = [getattr(value, it.name) for it in dataclasses.fields(kind)]
            others = getattr(value, "__dict__", None) if owners.is_users(kind.__module__) else None
            return _Same(kind), self.of(fields), self.of(others)
        raise Unequal(f"it holds a {kind.__qualname__}")

    def _expression(self, expression: sympy.Basic) -> Hashable:
        for it in sorted(expression.free_symbols - self.symbols.keys(), key=str):
            self.symbols[it] = _symbol(len(self.symbols), it.is_integer, it.is_positive)
        return expression.xreplace(self.symbols)  # type: ignore[no-any-return]

    def _rank(self, what: str, address: int) -> int:
        """The same number for the same object, counting in the order of first sight."""
        return self._first.setdefault((what, address), len(self._first))

    def _graph(self, module: Any) -> Hashable:
        if type(module.graph._codegen) is not fx.graph.CodeGen:
            raise Unequal("it takes its inputs in a list")
        return tuple(self._node(module, it) for it in module.graph.nodes), self._notes(module.meta)

    def _notes(self, meta: dict[str, Any]) -> Hashable:
        return self._all(it for it in meta.items() if it[0] not in _NOT_COMPILED)

    def _node(self, module: Any, node: Any) -> Hashable:
        self._nodes[node], kwargs = len(self._nodes), node.kwargs
        target: Hashable = None
        if node.op == "get_attr":
            target = self._held(fx.graph_module._get_attr(module, node.target))
        elif node.target is triton_kernel_wrapper_mutation:  # it refers to tables, by number
            kernel = kernel_side_table.get_kernel(kwargs["kernel_idx"])
            constants = kernel_side_table.get_constant_args(kwargs["constant_args_idx"])
            target, kwargs = inductor.triton_source(kernel), {**kwargs, "constant_args_idx": constants}
        elif node.op == "call_module":
            raise Unequal("it calls a module")
        elif node.op not in ("placeholder", "output"):
            target = self.of(node.target)
        if isinstance(result := node.meta.get("example_value"), torch.Stream | torch.Event):
            raise Unequal("it uses a stream or an event")
        number = self.of(result) if type(result) in _NUMBERS else None
        return (
            node.op,
            target,
            self._all(node.args),
            self._all(kwargs.items()),
            self._notes(node.meta),
            number,
        )

    def _held(self, value: Any) -> Hashable:
        if isinstance(value, fx.GraphModule):
            return self._rank("object", id(value)), self._graph(value)
        if isinstance(value, torch.Tensor):
            return _Same(value), self._tensor(value, None), value.is_inference() or value._version
        raise Unequal(f"it holds a {type(value).__qualname__}")

    def _input(self, value: Any, fake: Any) -> Hashable:
        if not isinstance(value, torch.Tensor):
            return self.of(value)
        return self._tensor(value, fake if isinstance(fake, torch.Tensor) else None)

    def _tensor(self, tensor: Any, fake: Any) -> Hashable:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Unequal("it takes a sparse, nested or quantized tensor")
        layout = [*tensor.shape, *tensor.stride(), tensor.storage_offset()]
        if fake is not None and fake._has_symbolic_sizes_strides:
            symbolic = [*fake.shape, *fake.stride(), fake.storage_offset()]
            if not all(
                type(it) is int or it.node.hint in (real, None) for it, real in _pairs(symbolic, layout)
            ):
                raise Unequal("it resizes an input")
            layout = symbolic
        flags = tensor.requires_grad, tensor.is_leaf, tensor.is_inference(), tensor.is_conj(), tensor.is_neg()
        marks = self._all(getattr(tensor, it, None) for it in _MARKS if it != "grad_dtype" or tensor.is_leaf)
        kinds = _Same(type(tensor)), tensor.dtype, tensor.device
        common = kinds, self._all(layout), flags, marks, self._rank("object", id(tensor))
        if is_traceable_wrapper_subclass(tensor):
            names, context = tensor.__tensor_flatten__()
            parts = (self._input(getattr(tensor, it), getattr(fake, it, None)) for it in names)
            return common, tuple(names), tuple(parts), self.of(context)
        if torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) or not torch._C._has_storage(
            tensor
        ):
            raise Unequal(f"it takes a {type(tensor).__qualname__}")
        self._bases.setdefault(storage := torch._C._storage_id(tensor), []).append(tensor._base)
        # A float that changes is passed as a tensor.
        number = self.of(getattr(fake, "item_memo", None)) if not tensor.dim() else None
        return common, self._rank("storage", storage), tensor.data_ptr() % 16, number

    def conditions(self, guards: Iterable[Any]) -> list[sympy.Basic]:
        """Those of the shape guards that are about this graph's symbols alone, renamed."""
        own = (it for it in dict.fromkeys(it.expr for it in guards) if it.free_symbols <= self.symbols.keys())
        return [it.xreplace(self.symbols) for it in own]

    def ranges(self) -> Hashable:
        return tuple(
            (self._env.var_to_range.get(it), it in getattr(self._env, "size_like", ())) for it in self.symbols
        )

    def _known_of_symbols(self) -> Hashable:
        """What the backend may take for granted of the symbols."""
        if not self.symbols:
            return None
        checks = (it for group in self._env.deferred_runtime_asserts.values() for it in group)
        hints = tuple(map(getattr(self._env, "var_to_hint_override", {}).get, self.symbols))
        return frozenset(self.conditions([*self._env.guards, *checks])), self.ranges(), hints

    def _settings(self, backend: Any) -> Hashable:
        options = (inductor.options_of(backend) or {}).items()
        found = [(name, self._setting(it, may_be_a_pass=True)) for name, it in options]
        for name, entry, may_be_a_pass in configs.entries():
            value = configs.value_of(entry)
            if value is not entry.default and (
                type(value) is not type(entry.default) or value != entry.default
            ):
                found.append((name, self._setting(value, may_be_a_pass=may_be_a_pass)))
        return configs.backend_name(backend), tuple(found)

    def _setting(self, value: Any, *, may_be_a_pass: bool) -> Hashable:
        if may_be_a_pass and type(value) in (list, tuple):
            return tuple(self._setting(it, may_be_a_pass=True) for it in value)
        if may_be_a_pass and configs.is_custom_pass(value):
            if (uuid := configs.uuid_of(value)) is None:
                raise Unequal("a custom pass has no uuid()")
            return _Same(type(value)), self.of(uuid)
        try:
            return self.of(value)
        except Unequal:
            if may_be_a_pass:
                raise
            return _Same(value)  # Dynamo's own settings may list any object of the program's


def _pairs(symbolic: list[Any], real: list[int]) -> Iterable[tuple[Any, int]]:
    if len(symbolic) != len(real):
        raise Unequal("it resizes an input")
    return zip(symbolic, real, strict=True)


def thread_state() -> Hashable:
    C = torch._C
    if C._len_torch_dispatch_stack() or C._functorch.peek_interpreter_stack() is not None:
        raise Unequal("it is compiled under a dispatch mode or a function transform")
    devices = "cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu")
    ddp = DistributedDataParallel._get_active_ddp_module()
    return (
        C._dynamo.guards.GlobalStateGuard().__getstate__(),
        C._dispatch_tls_local_include_set().raw_repr(),
        C._dispatch_tls_local_exclude_set().raw_repr(),
        tuple((torch.is_autocast_enabled(it), torch.get_autocast_dtype(it)) for it in devices),
        torch.is_inference_mode_enabled(),
        torch.is_anomaly_enabled(),
        torch.autograd.forward_ad._current_level,
        torch.utils._device.CURRENT_DEVICE,
        torch.cuda.is_initialized() and torch.cuda.current_device(),
        ddp and ddp.bucket_bytes_cap,
    )
