"""The guards that stock PyTorch would have given an entry, and what it would have assumed unguarded.

Some strict rules fix stale code by changing the trace. The audit must undo those too: see `Differences`.
"""

import contextlib
import functools
import random
from collections.abc import Callable
from typing import Any, NamedTuple

from torch._dynamo import guards as dynamo_guards
from torch._dynamo.variables.user_defined import UserDefinedClassVariable
from torch._guards import TracingContext

from tripguard._collectors import lines
from tripguard._collectors.changes import condition
from tripguard._dynamo import assumptions
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.lowering.draft import Note
from tripguard._dynamo.runtime import entries
from tripguard._dynamo.strict.framework import assumed, skipped_guards
from tripguard._dynamo.strict.framework.assembly import guards_replaced, unbuilt
from tripguard._dynamo.strict.framework.trace import names_along
from tripguard._dynamo.strict.rules import cached_floats, randomness
from tripguard._objects.lookups import lookup
from tripguard._reports.records import Change

Assumption = Callable[[dict[str, Any]], Change | None]
"""Given a call's variables, it says what stock's compiled code would have got wrong."""


class StockGuards:
    def __init__(self, output_graph: Any, build: Callable[[Any], None], unguarded: set[str]) -> None:
        self._is_valid = [True]
        manager = object.__new__(dynamo_guards.CheckFunctionManager)
        # Dynamo calls this when an object that is guarded by its address dies.
        manager.invalidate = functools.partial(lambda flag, obj_str: flag.clear(), self._is_valid)
        added = assumptions.of(output_graph).departures.guards
        guards = (it for it in output_graph.guards.inner if id(it) not in added)
        kept = [it for it in guards if unguarded.isdisjoint(names_along(it.originating_source))]
        with skipped_guards.in_this_thread(strict=False), guards_replaced(output_graph.guards, unbuilt(kept)):
            build(manager)
        self._manager = manager.guard_manager

    def passes(self, variables: dict[str, Any]) -> bool:
        return bool(self._is_valid) and entries.passes_stock_tree(self._manager.root, variables)


def _here(text: str, before: str, after: str) -> Change:
    line = lines.relied_on(Note([], TracingContext.extract_stack(), True))
    return Change(text, before, after, "random", True, line)


def _same_state(read: Callable[[dict[str, Any]], Any], state: object, change: Change) -> Assumption:
    def test(variables: dict[str, Any]) -> Change | None:
        try:
            return None if random.Random.getstate(read(variables)) == state else change
        except Exception:  # there is no generator any more, which the guards on its class see
            return None

    return test


class Differences:
    """How the current trace differs from stock's. It is kept when Dynamo restarts the trace."""

    def __init__(self) -> None:
        self.assumptions: dict[str, Assumption] = {}
        self.unguarded: set[str] = set()
        self._first_sources: dict[tuple[int, str], str] = {}

    def clear(self) -> None:
        self.assumptions.clear()
        self.unguarded.clear()
        self._first_sources.clear()

    def attach(self, patches: Patches) -> None:
        patches.before(manifest.RANDOM_METHOD, self._generator_used)
        patches.after(manifest.OBJECT_MRO_SOURCE, self._class_attribute_found)
        patches.after(manifest.CLASS_MRO_SOURCE, self._class_attribute_found)

    def _generator_used(self, variable: Any, tx: Any, name: str, args: Any, kwargs: Any) -> None:
        """Stock compiles in the state that a generator had, and replays it."""
        source, is_seeding = variable.source, name in ("seed", "setstate")
        if name == "seed" and randomness.is_unseeded(args, kwargs):
            self._seeded_afresh("seed() without a seed")
        if not is_seeding and id(variable.random) in assumed().scratch.unseeded_generators:
            self._seeded_afresh("random.Random() without a seed")
        if source is None or is_seeding or source in assumed().scratch.seeded_generators:
            return
        scope = {**dynamo_guards._get_closure_vars(), "G": tx.output.global_scope}
        with contextlib.suppress(Exception):  # a generator that only the traced code has
            read = eval(f"lambda L: {source.name}", scope)
            state = random.Random.getstate(read(tx.output.local_scope))
            text = condition(source.name)
            change = _here(f"{text}.getstate()", "(as compiled)", "another state")
            self.assumptions.setdefault(source.name, _same_state(read, state, change))

    def _seeded_afresh(self, what: str) -> None:
        change = _here(what, "(as compiled)", "a new seed on each call")
        self.assumptions.setdefault(what, lambda _: change)

    def _class_attribute_found(self, source: Any, variable: Any, tx: Any, name: str) -> None:
        """Stock gives equal attributes of unrelated classes one source, and so guards only the first."""
        kind = variable.value if isinstance(variable, UserDefinedClassVariable) else type(variable.value)
        if self._first_sources.setdefault((id(lookup(kind, name)), name), source.name) != source.name:
            self.unguarded.add(source.name)


class _CachedGraph(NamedTuple):
    record: cached_floats.Record
    conditions: list[str]
    """The conditions on its float inputs that the graph's operators rely on."""
    values: list[float]


class StockBackendCache:
    """Simulates AOTAutograd's cache as stock uses it, with no guards on floats. See `cached_floats`."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        """For the current compile: the floats that differ from the cached graph that stock would reuse."""
        self._graphs: dict[str, list[_CachedGraph]] = {}

    def attach(self, patches: Patches) -> None:
        patches.around(manifest.NODE_RUN, _noting_guards)
        patches.around(manifest.BACKEND_CALLED, _noting_guards)
        patches.after(manifest.BACKEND_CALLED, self._compiled)

    def _compiled(self, *_: Any, **__: Any) -> None:
        for numbers in cached_floats.graphs():
            if conditions := numbers.conditions(_operators_guards(numbers.shape_env)):
                assumed().unseen.add(
                    "its graph has the value of a changing float compiled in, and stock takes whichever "
                    "such graph an earlier run has left in AOTAutograd's cache"
                )
            values, ints = ([it.node.hint for it in some] for some in (numbers.floats, numbers.ints))
            cached = self._graphs.setdefault(numbers.record.key, [])
            fits = functools.partial(numbers.shape_env.evaluate_guards_expression, args=ints)
            taken = next((it for it in cached if it.record.on_ints and fits(it.record.on_ints)), None)
            if taken is None:
                cached.append(_CachedGraph(numbers.record, conditions, values))
            elif not numbers.meet(taken.conditions):
                pairs = zip(numbers.floats, taken.values, strict=True)
                self.changes += [_float_change(it, old) for it, old in pairs if it.node.hint != old]


def _operators_guards(shape_env: Any) -> list[Any]:
    """The shape guards that operators have asked for. The others come from branches that Dynamo traced."""
    found: list[Any] = vars(shape_env).setdefault("_tripguard_operators_guards", [])
    return found


def _noting_guards(original: Any, *args: Any, **kwargs: Any) -> Any:
    context = TracingContext.try_get()
    if not (shape_env := context and context.fake_mode and context.fake_mode.shape_env):
        return original(*args, **kwargs)
    known = len(shape_env.guards)
    result = original(*args, **kwargs)
    _operators_guards(shape_env).extend(shape_env.guards[known:])
    return result


def _float_change(number: Any, old: float) -> Change:
    source = number.node.shape_env.var_to_sources[number.node._expr][0]
    return Change(condition(source.name), repr(old), repr(number.node.hint), "cached_float")
