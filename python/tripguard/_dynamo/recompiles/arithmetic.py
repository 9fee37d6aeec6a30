"""Keeps Python's arithmetic on a generalised number as it is in eager code.

A kernel raises no ZeroDivisionError, so each operand is guarded to stay where its operation cannot raise. And
what reaches no kernel is computed by the entry's bytecode, so a mere counter stays out of the graph.
"""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch import fx
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.variables import SymNodeVariable

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.recompiles.history import Attempt, current, tracing

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)
_PLAIN = (int, float, bool)
_RING = {operator.add, operator.sub, operator.mul, operator.neg, operator.iadd, operator.isub, operator.imul}
_DIVIDE = {operator.truediv, operator.floordiv, operator.mod}
_DIVIDE |= {operator.itruediv, operator.ifloordiv, operator.imod}
# These are defined for every finite number.
_TOTAL = {*_RING, operator.pos, operator.abs, operator.not_, operator.and_, operator.or_, operator.xor}
_TOTAL |= {operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge, abs, min, max, round}
_TOTAL |= {torch.sym_min, torch.sym_max, torch.sym_int, torch.sym_float, torch.sym_not, torch.sym_sum}
_TOTAL |= {math.floor, math.ceil, math.trunc, math.sin, math.cos, math.tanh}
_TOTAL |= {torch._sym_sin, torch._sym_cos, torch._sym_tanh}
_OF_POSITIVES = {math.sqrt, math.log2, torch._sym_sqrt, torch._sym_log2}
# With a tensor, these take any number, or else PyTorch guards it as a size or an index.
_TOTAL_FOR_TENSORS = {operator.getitem, operator.setitem, torch.arange, torch.add, torch.sub, torch.mul}
_TOTAL_FOR_TENSORS |= {"add", "add_", "sub", "sub_", "mul", "mul_", "narrow", torch.narrow}
_LARGEST_EXPONENT = 8
_MOST_TERMS = 200
"""SymPy takes exponential time over an expression that reuses its parts."""
_MOST_STEPS = 64


def _stays_defined(target: Any, values: list[Any]) -> bool | None:
    """Comparing a symbol adds a guard. None for an operation that is not listed."""
    if target in _DIVIDE:
        return len(values) > 1 and (type(values[1]) not in _NUMBERS or bool(values[1] != 0))
    if target in _OF_POSITIVES:
        return bool(values[0] > 0)
    if target in (operator.pow, operator.ipow, math.pow) and not isinstance(values[0], torch.Tensor):
        base, exponent = values
        if type(base) is float and type(exponent) in _NUMBERS:  # a decay
            return 0 < base <= 1 and bool(exponent >= 0)
        is_small = type(exponent) in (int, float) and abs(exponent) <= _LARGEST_EXPONENT
        return type(base) is torch.SymInt and bool(base > 0) if is_small else None
    return target in _TOTAL or None


def _node_made(
    made: Any, _tracer: Any, kind: str, target: Any, args: Any = (), kwargs: Any = None, *_: Any, **__: Any
) -> None:
    if (miss := current.get()) is None or not miss.attempt.symbols:
        return
    leaves: list[Any] = []
    fx.node.map_aggregate((args, kwargs or {}), leaves.append)
    values = [it.node.meta.get("example_value") if isinstance(it, fx.Proxy) else it for it in leaves]
    expressions = [it.node.expr for it in values if type(it) in _NUMBERS]
    used = set().union(*(it.free_symbols for it in expressions))
    symbols = miss.attempt.symbols.items()
    names = [source.name for node, source in symbols if node.meta["example_value"].node.expr in used]
    if not names:
        return
    terms = itertools.chain.from_iterable(map(sympy.preorder_traversal, expressions))
    is_defined = _stays_defined(target, values)
    if is_defined is None:
        miss.attempt.unlisted[made.node] = names
        ours = {node.meta["example_value"].node.expr for node, _ in symbols}
        ints = (it for it in values if type(it) is torch.SymInt and it.node.expr.free_symbols & ours)
        # A kernel would not raise on a division by zero or on a negative power, as eager code does.
        is_defined = target in _TOTAL_FOR_TENSORS or all(it > 0 or it < 0 for it in ints)
    if not is_defined or list(itertools.islice(terms, _MOST_TERMS, None)):
        miss.back_off(names)


def in_unlisted_operations(attempt: Attempt) -> list[str]:
    """The sources that went into an operation which is not listed here, and which gave no tensor."""
    results = ((node.meta.get("example_value"), names) for node, names in attempt.unlisted.items())
    return [name for result, names in results if type(result) in (*_NUMBERS, *_PLAIN) for name in names]


def _parts(value: Any, inputs: dict[Any, Any]) -> Iterator[Any]:
    """Each step of a computation, as often as it is used."""
    yield value
    for argument in value.args if type(value) is fx.Node and value not in inputs else ():
        yield from _parts(argument, inputs)


def _cannot_raise(step: Any, inputs: dict[Any, Any]) -> bool:
    if type(step) is not fx.Node or step in inputs:
        return type(step) in (int, float, fx.Node)
    return not step.kwargs and (
        step.target in _RING or (step.target in _DIVIDE and type(step.args[1]) in (int, float))
    )


def _emit(codegen: Any, value: Any, inputs: dict[Any, Any]) -> None:
    if type(value) is not fx.Node:
        codegen.append_output(codegen.create_load_const(value))
    elif value in inputs:
        codegen(inputs[value])
    else:
        codegen.add_push_null(lambda: codegen.load_import_from("operator", value.target.__name__))
        for argument in value.args:
            _emit(codegen, argument, inputs)
        codegen.extend_output(create_call_function(len(value.args), False))


def _emitting(original: Any, codegen: Any, value: Any, *args: Any, **kwargs: Any) -> None:
    miss = tracing(codegen.tx)
    if miss and (inputs := miss.attempt.symbols) and hasattr(type(value), "unwrap"):
        node = value.unwrap().proxy.node if type(value.unwrap()) is SymNodeVariable else None
        steps = list(itertools.islice(_parts(node, inputs), _MOST_STEPS))
        if len(steps) < _MOST_STEPS and all(_cannot_raise(it, inputs) for it in steps):
            for it in inputs.keys() & steps:
                miss.choose_number(inputs[it].name, it.meta["example_value"])
            _emit(codegen, node, inputs)
            return
    original(codegen, value, *args, **kwargs)


def install(patches: Patches) -> None:
    patches.after(manifest.NODE_MADE, _node_made)
    patches.around(manifest.VALUE_EMITTED, _emitting)
