"""Comparisons and hashes that are written in C, such as those of a date, a Decimal or a bytearray.

From PyTorch 2.13, Dynamo runs them on the real objects and compiles in the answer, but guards only the types.
"""

import dataclasses
import functools
import inspect
import types
from collections.abc import Iterator
from typing import Any

from torch._dynamo.variables import base
from torch._guards import Source

from tripguard import _core
from tripguard._dynamo.hooks import survey

from ..framework import (
    UNREACHABLE,
    GuardCursor,
    Label,
    Patches,
    SourceValues,
    Trace,
    assumed,
    manifest,
    strict_guard,
    tracer,
)

_SCALARS = (int, float, complex, str, bytes)


@dataclasses.dataclass(eq=False)
class _Constant:
    """An operand that has no source. Its value may not be hashable."""

    value: object


def install(patches: Patches) -> None:
    if survey.release() < 13:
        return
    patches.after(manifest.OBJECT_COMPARE, _compared)
    patches.after(manifest.OBJECT_HASH, lambda _result, variable, *_, **__: _note("__hash__", variable))


def _compared(result: Any, variable: Any, tx: Any, other: Any, op: str) -> None:
    if getattr(result, "value", None) is not NotImplemented:  # which follows from the types
        _note(op, variable, other)


def _note(name: str, variable: Any, *others: Any) -> None:
    slot = inspect.getattr_static(type(variable.value), name, None)
    is_in_c = type(slot) is types.WrapperDescriptorType and slot.__objclass__ is not object
    # Dynamo traces the slots of a subclass of list, int and the like, and guards what they read.
    if not is_in_c or variable._base_methods is not None:
        return
    operands = [_operand(it) for it in (variable, *others)]
    if None not in operands:
        for source in (it for it in operands if isinstance(it, Source)):
            assumed().folded_slots.add((source, slot, *operands))


def _operand(variable: Any) -> Source | _Constant | None:
    """Where a guard finds the value, or else the value itself. None if it has no real one."""
    value = variable.get_real_python_backed_value()
    if value is base.NO_SUCH_SUBOBJ:
        return None
    is_reachable = variable.source and SourceValues(tracer().output).of(variable.source) is not UNREACHABLE
    return variable.source if is_reachable else _Constant(value)


def make_guards(trace: Trace) -> Iterator[Any]:
    for (slot, *operands), stack in {key[1:]: it for key, it in trace.assumed.folded_slots.items()}.items():
        sources = [it for it in operands if isinstance(it, Source)]
        if not all(_is_fixed(trace, slot, it) for it in sources):
            label = Label("EXACT_VALUE", sources[0].name)
            yield strict_guard(label, None, stack, _require_same_answer, slot, operands)


def _is_fixed(trace: Trace, slot: Any, source: Source) -> bool:
    """Whether stock's guards allow just one value there."""
    value = trace.value(source)
    # These slots read only the number or the text of a subclass's object, such as a member of an IntEnum.
    is_scalar = slot.__objclass__ in _SCALARS and issubclass(type(value), _SCALARS)
    is_immutable = is_scalar or _core.is_constant(value)
    return is_immutable and bool(trace.stock_guards(source, "ID_MATCH", "EQUALS_MATCH", "CONSTANT_MATCH"))


def _require_same_answer(root: GuardCursor, slot: Any, operands: list[Any]) -> None:
    sources = [it for it in operands if isinstance(it, Source)]
    constants = {index: it.value for index, it in enumerate(operands) if not isinstance(it, Source)}
    ask, read = functools.partial(_ask, slot.__objclass__, slot.__name__, constants), root.reader(sources)
    answer = ask([root.at(it).value for it in sources])
    words = ", ".join(it.name if isinstance(it, Source) else "..." for it in operands)
    root.require_last(lambda it: ask(read(it)) == answer, f"{slot.__qualname__}({words}) gives what it gave")


def _ask(owner: type, name: str, constants: dict[int, object], values: list[object]) -> object:
    for index, constant in constants.items():
        values.insert(index, constant)
    try:
        return vars(owner)[name](*values)
    except (TypeError, ValueError, ArithmeticError):  # as for a time with a zone beside one without
        return None
