"""The guards of one entry, and what its meter has measured, under the names that the user knows."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

from tripguard import _core
from tripguard._collectors import lines
from tripguard._collectors.breaks import Break
from tripguard._collectors.changes import condition
from tripguard._collectors.functions import Function
from tripguard._dynamo.lowering.draft import Note
from tripguard._dynamo.runtime.entries import ManagedEntry
from tripguard._engine import steps
from tripguard._engine.kinds import GuardKind, StepKind
from tripguard._phrases.spelling import SourceText, fill
from tripguard._phrases.values import ObjectNames, summary
from tripguard._reports.grouping import pattern

WHOLE_CALL = "(whole call)"
_WORK = {"step": "fetch", "witness": "witness scan", "relations": "shape guards and aliasing"}


def _check(source: SourceText, native: _core.Guard, note: Note, names: ObjectNames) -> str:
    if source.role == "secret":
        return "is unchanged"
    guard = GuardKind.of(native)
    text = fill(guard.requirement, "", guard, summary, lambda address: names.name(address, "the same object"))
    return text or condition(*note.verbose_parts)


@dataclasses.dataclass
class BreakCost:
    count: int = 0
    calls: int = 0
    seconds: float = 0.0
    recompile_seconds: float = 0.0
    """The part of `seconds` that lies within recompiles."""
    guard_seconds: float = 0.0
    """The part that went to checking guards."""


class Measures:
    """Sums over the meters of several entries. The nanoseconds of single guards are weighted by calls."""

    def __init__(self) -> None:
        self.checks = self.fast_checks = self.eager_hits = self.sampled_calls = 0
        self.nanoseconds = self.fast_nanoseconds = 0
        self.breaks: collections.defaultdict[Break, BreakCost] = collections.defaultdict(BreakCost)
        self.live: collections.Counter[tuple[str, str]] = collections.Counter()
        self.modules: collections.Counter[str] = collections.Counter()
        self.invalidations: collections.Counter[tuple[str, str]] = collections.Counter()


class Inventory:
    """A live entry, with the meter that counts and times its checks."""

    def __init__(
        self, managed: ManagedEntry, function: Function, ends_at: Break | None, is_eager: bool
    ) -> None:
        self.meter = _core.Meter(managed.entry)
        self._built, self._ends_at, self._is_eager = managed.built, ends_at, is_eager
        self._speller = function.speller(managed.built.tree)
        starts = [StepKind.of(step) for step, _ in managed.built.tree.root.edges]
        self._variables = {it.variable for it in starts if isinstance(it, steps.Local)}
        self._variables |= {"self", *dict(function.aliases).values()}

    def _module_of(self, source: SourceText) -> str:
        """The submodule that holds a value, as in `layers[*].mlp`, or else the argument that holds it."""
        if source.module:
            return pattern("".join(source.parts[: source.module]))
        if not source.parts:
            return WHOLE_CALL
        return source.parts[0] if source.parts[0] in self._variables else "(globals and classes)"

    def add_to(self, measures: Measures, names: ObjectNames) -> None:
        meter, tree = self.meter, self._built.tree
        measures.checks += meter.calls
        measures.fast_checks += meter.fast_calls
        measures.eager_hits += meter.calls * self._is_eager
        measures.nanoseconds += meter.nanoseconds
        measures.fast_nanoseconds += meter.fast_nanoseconds
        if self._ends_at and meter.calls:
            measures.breaks[self._ends_at].calls += meter.calls
            measures.breaks[self._ends_at].seconds += meter.nanoseconds * 1e-9
            measures.breaks[self._ends_at].guard_seconds += meter.nanoseconds * 1e-9
        measures.sampled_calls += meter.fast_calls if meter.samples else 0
        for work, position, index, nanoseconds in meter.spent():
            if work == "relations" and not tree.relations:
                continue
            source, check = self._speller.at(position), _WORK.get(work)
            if check is None:
                guard = self._built.node(position).guards[index]
                check = _check(source, guard, self._built.note(position, index), names)
            weighted = nanoseconds * meter.fast_calls // meter.samples
            measures.live[str(source) or ("globals()" if position else WHOLE_CALL), check] += weighted
            measures.modules[self._module_of(source)] += weighted
        for position, cause, times in meter.invalidations():
            measures.invalidations[str(self._speller.at(position)) or "globals()", cause] += times

    def guards(self, names: ObjectNames) -> Iterator[dict[str, Any]]:
        live = {(position, index) for work, position, index, _ in self.meter.spent() if work == "guard"}

        def row(source: SourceText, check: str, note: Note, is_live: bool | None) -> dict[str, Any]:
            line = lines.relied_on(note)
            return {
                "path": list(source.parts),
                "module": self._module_of(source),
                "check": check,
                "strict": note.strict,
                "live": is_live,
                "relied_on_at": line
                and {"file": line.file, "number": line.number, "function": line.function},
            }

        for position, (source, node) in enumerate(self._speller.all()):
            for index, guard in enumerate(node.guards):
                note = self._built.note(position, index)
                is_live = (position, index) in live if self.meter.samples else None
                yield row(source, _check(source, guard, note, names), note, is_live)
        for note in self._built.relation_notes:
            yield row(SourceText(), condition(*note.verbose_parts), note, None)
