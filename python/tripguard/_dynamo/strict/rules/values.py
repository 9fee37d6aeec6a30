"""Constants that stock cannot tell apart: 0.0 and -0.0, two NaNs, (1,) and (1.0,), a list inside a tuple."""

import copy
import math
import reprlib
from collections.abc import Iterator
from typing import Any

import sympy
import torch
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables.constant import ConstantVariable

from tripguard._dynamo.hooks import survey
from tripguard._engine import guards

from ..framework import PASS, GuardCursor, Label, Patches, Trace, assumed, manifest, strict_guard
from ..framework.trace import takes_guards

_CONTAINERS = (tuple, list, set, frozenset, dict, slice, torch.Size)
_UNAMBIGUOUS = (str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)
_SCALARS = (bool, int, float, complex, bytes, *_UNAMBIGUOUS)


def install(patches: Patches) -> None:
    patches.instead(manifest.FLOAT_WRAPPED, _keeping_constant)


def _keeping_constant(original: Any, builder: Any, value: float) -> Any:
    """Keep a float constant if it is -0.0, or if a nested region captures it.

    A symbol has no negative zero, and would turn into 0.0 when it is specialized.
    Nor can a nested region capture a float that is a symbol: Dynamo raises an error.
    """
    is_captured = any(builder.source not in it.sources for it in assumed().scratch.open_regions)
    if (is_captured or (value == 0 and math.copysign(1, value) < 0)) and takes_guards(builder.source):
        builder.install_guards(GuardBuilder.CONSTANT_MATCH)
        return ConstantVariable.create(value, source=builder.source)
    return PASS


def is_plain(value: object, depth: int = 16) -> bool:
    """Whether a value is made of scalars and builtin containers alone."""
    if type(value) in _CONTAINERS:
        return depth > 0 and all(is_plain(item, depth - 1) for item in _items(value))
    return type(value) in _SCALARS


def require_exact(cursor: GuardCursor) -> None:
    kind = guards.SameBits if type(cursor.value) in (float, complex) else guards.Exact
    cursor.require(kind(_snapshot(cursor.value)), f"{cursor.text} is exactly {reprlib.repr(cursor.value)}")


def _items(container: Any) -> Any:
    if type(container) is slice:
        return container.start, container.stop, container.step
    return [*container, *container.values()] if type(container) is dict else container


def _snapshot(value: Any) -> Any:
    kind = type(value)
    if kind is tuple or kind is list:
        return kind(map(_snapshot, value))
    if kind is dict:
        return {key: _snapshot(item) for key, item in value.items()}
    if kind is slice:
        return slice(*map(_snapshot, _items(value)))
    return copy.copy(value) if kind is set else value


def _is_ambiguous(value: Any) -> bool:
    """Whether a different value could pass stock's guard, which checks the outermost type and `==`."""
    kind = type(value)
    if kind is float:
        return bool(value == 0 or value != value)
    if kind is complex:
        return bool(value != value or value.real == 0 or value.imag == 0)
    items = _items(value) if kind in _CONTAINERS and kind is not torch.Size else ()
    return any(type(it) in (*_CONTAINERS, bool, int, float, complex) for it in items)


def _stock_compares_bits(value: object) -> bool:
    return type(value) in (float, complex) and survey.release() >= 15


def make_guards(trace: Trace) -> Iterator[Any]:
    compared = {
        guard.name: (guard.originating_source, guard.user_stack)
        for guard in trace.of_kind("EQUALS_MATCH", "CONSTANT_MATCH")
        if not _stock_compares_bits(trace.value(guard.originating_source))
    }
    for source in _specialized_floats(trace.output):
        compared.setdefault(source.name, (source, None))
    for name, (source, stack) in compared.items():
        if _is_ambiguous(trace.value(source)):
            yield strict_guard(Label("EXACT_VALUE", name), source, stack, require_exact)
    for guard in trace.of_kind("CONSTANT_SUBCLASS_MATCH"):
        value = trace.value(source := guard.originating_source)
        if isinstance(value, float) and float.__eq__(value, 0.0):
            yield strict_guard(Label("EXACT_VALUE", guard.name), source, guard.user_stack, _require_sign)


def _require_sign(cursor: GuardCursor) -> None:
    sign = math.copysign(1, cursor.value)
    cursor.require(lambda value: math.copysign(1, value) == sign, f"copysign(1, {cursor.text}) == {sign}")


def _specialized_floats(output: Any) -> Iterator[Any]:
    """The sources of floats that began as symbols, and that a shape guard now compares with `==`.

    That may be in an expression: `2 * width == 0.0` holds of -0.0 too.
    """
    fakes = getattr(output, "tracked_fakes", None) or ()
    if not (floats := [it for it in fakes if isinstance(it.fake, torch.SymFloat)]):
        return
    equalities = [it.expr for it in output.shape_env.guards if isinstance(it.expr, sympy.Eq)]
    for tracked in floats:
        node = tracked.fake.node
        if node.expr.is_number or any(it.free_symbols & node.expr.free_symbols for it in equalities):
            yield tracked.source
