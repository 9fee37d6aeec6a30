"""Floats whose value is compiled into a graph that AOTAutograd caches.

A float that changes enters the graph as a tensor, so the cache's key is the same for every value. Where an
operator needs the number itself, as `huber_loss` does for `delta`, it is compiled in, and a shape guard such
as `width + 0.125 == 0.625` protects it. But the cache's record keeps only the shape guards on ints, so it
serves every other value too. This rule has the record keep the guards on floats as well.

Inductor's own cache needs no such help: it is keyed by the traced graph, which spells the number out.
"""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._guards import TracingContext
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import SymExprPrinter

from tripguard._objects.fingerprints import digest

from ..framework import Patches, backend_key, manifest

_SEPARATOR = " # "


@dataclasses.dataclass
class Record:
    """A graph's place in the cache, which an audit asks for."""

    key: str = ""
    on_ints: str | None = None
    """Stock's part of its guards, once it is in the cache. In training, that is after the first backward."""


class Numbers:
    """The symbolic ints and floats among one graph's inputs.

    A condition is a line of Python that calls them by position, such as `L['t1'] + 0.125 == 0.625`. So it
    means the same for any graph with that key, in any process.
    """

    def __init__(self, inputs: Sequence[object]) -> None:
        numbers = (_held_by(it) if isinstance(it, torch.Tensor) else it for it in inputs)
        self._numbers = [
            it for it in numbers if isinstance(it, torch.SymInt | torch.SymFloat) and it.node.has_hint()
        ]
        self.ints = [it for it in self._numbers if isinstance(it, torch.SymInt)]
        self.floats = [it for it in self._numbers if isinstance(it, torch.SymFloat)]
        self.record = Record()

    @property
    def shape_env(self) -> Any:
        return self.floats[0].node.shape_env

    def conditions(self, guards: Sequence[Any] | None = None) -> list[str]:
        """What these shape guards, or all so far, say of the floats, and what each is known to equal."""
        guards = self.shape_env.guards if guards is None else guards
        # `_expr` is a number's own symbol. `expr` is what the symbol has since been replaced by.
        symbols = set().union(*(it.node._expr.free_symbols for it in self.floats))
        printed = _Printer(self._numbers).doprint
        found = [printed(it.expr) for it in guards if it.expr.free_symbols & symbols]
        replaced = (it.node for it in self.floats if it.node.expr != it.node._expr)
        found += [f"{printed(it._expr)} == {printed(it.expr)}" for it in replaced]
        return list(dict.fromkeys(found))

    def meet(self, conditions: Sequence[str]) -> bool:
        values = [it.node.hint for it in self._numbers]
        return all(self.shape_env.evaluate_guards_expression(it, values) for it in conditions)

    def assume(self, conditions: Sequence[str]) -> bool:
        """Evaluating a condition on the symbols makes it a shape guard of the entry that is being made."""
        known = self.conditions()
        new = (it for it in conditions if it not in known)
        return all(self.shape_env.evaluate_guards_expression(it, self._numbers) for it in new)


class _Printer(SymExprPrinter):  # type: ignore[misc]
    def __init__(self, numbers: Sequence[Any]) -> None:
        super().__init__()
        self._positions = {it.node._expr: position for position, it in enumerate(numbers)}
        self._shape_env = numbers[0].node.shape_env

    def _print_Symbol(self, symbol: sympy.Symbol) -> str:
        if symbol in self._positions:
            return f"L['t{self._positions[symbol]}']"
        # The graph has no such input, so the condition is narrowed to the value that it has now.
        values = getattr(self._shape_env, "backed_var_to_val", None) or self._shape_env.var_to_val
        return f"({self.doprint(values[symbol])})"


def _held_by(tensor: torch.Tensor) -> object:
    """The float that `tensor.item()` gives, if it has a symbol."""
    read = getattr(fake_tensor, "maybe_get_item_memo", lambda it: getattr(it, "item_memo", None))
    number = read(tensor)
    return number if isinstance(number, torch.SymFloat) else None


def install(patches: Patches) -> None:
    patches.around(manifest.BACKEND_KEY, _key)
    patches.around(manifest.RECORD_GUARDED, _record_guards)
    patches.around(manifest.RECORD_TESTED, _record_fits)


def graphs() -> list[Numbers]:
    """This compile's graphs that have floats. The last is the one that is being looked up.

    They are not among the notes, since a backward graph is compiled and recorded after the trace has ended.
    """
    context = TracingContext.try_get()
    if not (shape_env := context and context.fake_mode and context.fake_mode.shape_env):
        return []
    found: list[Numbers] = vars(shape_env).setdefault("_tripguard_floats", [])
    return found


def _key(original: Any, module: Any, inputs: Sequence[object], *args: Any, **kwargs: Any) -> tuple[str, Any]:
    """A graph with floats gets a key that stock does not use, since stock's records lack those guards."""
    key, explanation = original(module, inputs, *args, **kwargs)
    if (numbers := Numbers(inputs)).floats and not backend_key.is_unique(key):
        key = numbers.record.key = key[0] + digest(key, "with guards on floats")
        graphs().append(numbers)
    return key, explanation


def _record_guards(original: Any, cache_info: Any) -> str | None:
    on_ints: str | None = original(cache_info)
    # There are several only where DDP has split a graph into equal parts.
    if not (alike := [it for it in graphs() if it.record.key == cache_info.cache_key]):
        return on_ints
    alike[0].record.on_ints = on_ints = on_ints or "True"
    return f"{on_ints}{_SEPARATOR}{json.dumps([line for it in alike for line in it.conditions()])}"


def _record_fits(original: Any, guards: str, ints: Sequence[object]) -> bool:
    on_ints, _, on_floats = guards.partition(_SEPARATOR)
    if not on_floats or not graphs():
        return bool(original(on_ints, ints))
    numbers, conditions = graphs()[-1], json.loads(on_floats)
    # Floats first: `original` has the entry take on the record's other assumptions, if they hold.
    if fits := numbers.meet(conditions) and bool(original(on_ints, ints)) and numbers.assume(conditions):
        numbers.record.on_ints = on_ints
    return fits
