"""Makes a number or a parameter's size symbolic, where Dynamo would always take it as fixed."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch._dynamo import config, utils
from torch._dynamo.variables import SymNodeVariable, builder
from torch._inductor import config as inductor_config
from torch.fx.experimental.symbolic_shapes import DimDynamic, StatefulSymbolicContext

from tripguard._dynamo import inductor, operators
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import PASS, Patches
from tripguard._dynamo.recompiles.history import Miss, is_open, tracing

_LARGEST = 2**53
"""Kernels compute with 64 bits, where Python's ints have no end."""


def _is_marked_static(name: str) -> bool:
    return bool(getattr(builder, "is_static_source", lambda _: False)(name))


def wrap_int(miss: Miss, maker: Any, value: int) -> Any:
    name = maker.source.name
    if config.automatic_dynamic_shapes and not utils.is_int_specialization_case(value, maker.source):
        return PASS  # Dynamo makes it symbolic by itself
    if not miss.keeps_changing(name, value) or config.specialize_int or _is_marked_static(name):
        return PASS
    variable = maker.wrap_symint(value, dynamism=DimDynamic.DYNAMIC)
    if type(variable) is SymNodeVariable:
        miss.choose_number(name, variable.sym_num)
        miss.attempt.symbols[variable.proxy.node] = maker.source
    return variable


def wrap_float(miss: Miss, maker: Any, value: float) -> Any:
    """Dynamo makes a float symbolic by itself, but fixes it again if the graph has to return a new one."""
    if maker.allow_lazy_constant or not miss.keeps_changing(maker.source.name, value):
        return PASS
    with config.patch(assume_static_by_default=False):
        variable = maker.wrap_symfloat(value)
    if type(variable) is SymNodeVariable:
        miss.attempt.symbols[variable.proxy.node] = maker.source
        if not config.automatic_dynamic_shapes:
            miss.choose_number(maker.source.name, variable.sym_num)
    return variable


def _sizes_chosen(
    original: Any, tensor: Any, tx: Any, source: Any, is_static: bool, *more: Any, **named: Any
) -> Any:
    """Open the sizes that have changed of a parameter, a buffer or another tensor of a module's."""
    context, miss = original(tensor, tx, source, is_static, *more, **named), tracing(tx)
    if not (miss and is_static and config.automatic_dynamic_shapes) or tensor.is_nested or not tensor.dim():
        return context
    name, shape = source.name, tuple(tensor.shape)
    if type(context) is not StatefulSymbolicContext or not all(type(it) is int for it in shape):
        return context
    if not miss.keeps_changing(name, shape) or _is_marked_static(name):
        return context
    alike = [it for it in miss.history.values.get(name, ()) if type(it) is tuple and len(it) == len(shape)]
    fixed = {it for it, size in enumerate(shape) if alike and all(other[it] == size for other in alike)}
    fixed.update(getattr(tensor, "_dynamo_static_indices", ()))
    known = tx.output.input_source_to_sizes_strides
    if any(size > 1 for it, size in enumerate(shape) if it not in fixed):  # Dynamo fixes a size of 0 or 1
        miss.attempt.chosen[name] = lambda: source not in known or any(map(is_open, known[source]["size"]))
    sizes = [DimDynamic.STATIC if it in fixed else DimDynamic.DYNAMIC for it in range(len(shape))]
    return dataclasses.replace(context, dynamic_sizes=sizes)


def _computed_ints(module: Any, symbol: sympy.Symbol) -> Iterator[Any]:
    results = (it.meta.get("example_value") for it in operators.nodes_in(module))
    return (it for it in results if type(it) is torch.SymInt and symbol in it.node.expr.free_symbols)


def _has_cuda_graphs(backend: Any) -> bool:
    """They would record one more graph for each value of an int, without end."""
    options = inductor.options_of(backend) or {}
    return bool(
        options.get("triton.cudagraphs", inductor_config.triton.cudagraphs) or utils._get_cudagraph_override()
    )


def check_graph(miss: Miss, output: Any, module: Any) -> None:
    """Back off from each number that has reached the graph and should not have, and bound the others."""
    nodes = set(module.graph.nodes)
    has_cuda_graphs = _has_cuda_graphs(miss.backend) or output.cudagraph_annotation
    for node, source in miss.attempt.symbols.items():
        if node not in nodes or not is_open(number := node.meta["example_value"]):
            continue
        is_int = type(number) is torch.SymInt
        is_unwanted = not config.automatic_dynamic_shapes or (is_int and has_cuda_graphs)
        results = _computed_ints(module, number.node.expr)
        is_bounded = all(it.node.has_hint() and -_LARGEST < it < _LARGEST for it in results)
        if not is_bounded or (is_unwanted and (is_int or node.users)):
            miss.back_off([source.name])


def install(patches: Patches) -> None:
    patches.around(manifest.SIZES_CHOSEN, _sizes_chosen)
