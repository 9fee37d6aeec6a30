"""Makes an int or a parameter's size symbolic, where Dynamo would always take it as fixed."""

import dataclasses
import operator
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo import config, utils
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.variables import SymNodeVariable, builder
from torch._inductor import config as inductor_config
from torch.fx.experimental.symbolic_shapes import DimDynamic, StatefulSymbolicContext

from tripguard._dynamo import inductor, operators
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import PASS, Patches
from tripguard._dynamo.recompiles.history import Miss, tracing

_NEVER_RAISE = (operator.add, operator.sub, operator.mul, operator.neg, operator.iadd, operator.isub)
_DIVIDE = (operator.floordiv, operator.mod)
_LARGEST = 2**53
"""Kernels compute with 64 bits, where Python's ints have no end."""


def _is_open(number: Any) -> bool:
    """Whether the trace has left this number symbolic."""
    return type(number) is torch.SymInt and number.node.maybe_as_int() is None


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
        miss.attempt.chosen[name] = lambda: _is_open(variable.sym_num)
        miss.attempt.symbols[variable.proxy.node] = maker.source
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
        miss.attempt.chosen[name] = lambda: source not in known or any(map(_is_open, known[source]["size"]))
    sizes = [DimDynamic.STATIC if it in fixed else DimDynamic.DYNAMIC for it in range(len(shape))]
    return dataclasses.replace(context, dynamic_sizes=sizes)


def _is_arithmetic(value: Any, inputs: dict[Any, Any]) -> bool:
    """Whether this is computed from generalised ints and constants alone, in steps that cannot raise."""
    if type(value) is not fx.Node or value in inputs:
        return type(value) in (int, fx.Node)
    is_safe = value.target in _NEVER_RAISE or (value.target in _DIVIDE and type(value.args[1]) is int)
    return is_safe and not value.kwargs and all(_is_arithmetic(it, inputs) for it in value.args)


def _emit(codegen: Any, value: Any, inputs: dict[Any, Any]) -> None:
    if type(value) is int:
        codegen.append_output(codegen.create_load_const(value))
    elif value in inputs:
        codegen(inputs[value])
    else:
        codegen.add_push_null(lambda: codegen.load_import_from("operator", value.target.__name__))
        for argument in value.args:
            _emit(codegen, argument, inputs)
        codegen.extend_output(create_call_function(len(value.args), False))


def _emitting(original: Any, codegen: Any, value: Any, *args: Any, **kwargs: Any) -> None:
    """Have the bytecode compute `steps + 1`. A counter that no kernel reads then stays out of the graph."""
    inputs = miss.attempt.symbols if (miss := tracing(codegen.tx)) else None
    variable: Any = value.unwrap() if inputs and hasattr(type(value), "unwrap") else None
    if inputs and type(variable) is SymNodeVariable and _is_arithmetic(variable.proxy.node, inputs):
        _emit(codegen, variable.proxy.node, inputs)
    else:
        original(codegen, value, *args, **kwargs)


def _computed_ints(module: Any, symbol: sympy.Symbol) -> Iterator[Any]:
    results = (it.meta.get("example_value") for it in operators.nodes_in(module))
    return (it for it in results if type(it) is torch.SymInt and symbol in it.node.expr.free_symbols)


def _wants_fixed_kernels(backend: Any) -> bool:
    """CUDA graphs would record one more graph for each value of an int, without end."""
    is_graphed = (inductor.options_of(backend) or {}).get(
        "triton.cudagraphs", inductor_config.triton.cudagraphs
    )
    return bool(is_graphed or utils._get_cudagraph_override() or not config.automatic_dynamic_shapes)


def check_graph(miss: Miss, output: Any, module: Any) -> None:
    """Back off from each int that has reached the graph and should not have, and bound the others."""
    inputs = set(module.graph.find_nodes(op="placeholder"))
    wants_fixed = _wants_fixed_kernels(miss.backend) or output.cudagraph_annotation
    for node, source in miss.attempt.symbols.items():
        if node in inputs and _is_open(number := node.meta["example_value"]):
            results = list(_computed_ints(module, number.node.expr))
            if wants_fixed or not all(it.node.has_hint() and -_LARGEST < it < _LARGEST for it in results):
                miss.back_off([source.name])


def install(patches: Patches) -> None:
    patches.around(manifest.SIZES_CHOSEN, _sizes_chosen)
    patches.around(manifest.VALUE_EMITTED, _emitting)
