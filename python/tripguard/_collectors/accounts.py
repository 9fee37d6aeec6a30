"""The profile's counters for one function."""

import collections
import copy
import dataclasses
from typing import Any

from tripguard import _core
from tripguard._collectors.breaks import Break, Skip
from tripguard._collectors.functions import Function
from tripguard._collectors.inventory import Inventory, Measures
from tripguard._phrases.values import ObjectNames
from tripguard._reports import grouping
from tripguard._reports.records import Line
from tripguard._reports.wording import PHASES

_MOST_COMPILES = 256
_MOST_ROWS = 50


def as_data(line: Line | None) -> dict[str, Any] | None:
    return None if line is None else dataclasses.asdict(line)


def _by_pattern(counts: collections.Counter[tuple[str, str]]) -> list[tuple[str, str, int, int]]:
    """Groups sources that differ only in indices. Rows are (source, label, sum, sources), largest first."""
    groups: dict[tuple[str, str], dict[str, int]] = {}
    for (source, label), count in counts.items():
        groups.setdefault((grouping.pattern(source), label), {})[source] = count
    rows = [
        (grouping.common_source(list(group)), label, sum(group.values()), len(group))
        for (_, label), group in groups.items()
    ]
    return sorted(rows, key=lambda row: -row[2])[:_MOST_ROWS]


class Account:
    """One function's profile. Of a dropped entry it keeps only text and numbers, never user objects."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.skip: Skip | None = None
        self.live: dict[_core.Entry, Inventory] = {}
        self.start_afresh()

    def start_afresh(self) -> None:
        self.unchecked_calls = 0
        """Calls of compiled code that the engine did not check: after a miss, or on stock guards."""
        self.entries = self.fallback_entries = self.recompiles = self.abandoned_recompiles = 0
        self.phases = dict.fromkeys(PHASES, 0.0)
        self.compiles: collections.deque[dict[str, Any]] = collections.deque(maxlen=_MOST_COMPILES)
        self.backward_compiles: collections.deque[dict[str, Any]] = collections.deque(maxlen=_MOST_COMPILES)
        self.loads: collections.deque[dict[str, Any]] = collections.deque(maxlen=_MOST_COMPILES)
        self.cache_notes: dict[str, None] = {}
        self.eager = _core.Timer()
        self.untimed_eager_calls = 0
        self.compiling_while_eager = 0.0
        self.guards_while_eager = 0.0
        """The seconds of its timed eager calls that went to the guards of the functions that they call."""
        self.warm_up = 0, 0.0, 0.0
        """What `timed()` gave after its first few eager calls, which are too slow to stand for the others."""
        self.last_timed = 0.0
        """When its last timed eager call began."""
        self.timed_within: collections.Counter[Account | None] = collections.Counter()
        """How many of its timed eager calls were made by an eager call of each other function, or of none."""
        self.modules: set[int] = set()
        """The addresses of the modules that have been among the arguments of its compiles."""
        self._dropped = Measures()
        self.breaks = self._dropped.breaks
        self._busiest_dropped: tuple[int, list[dict[str, Any]]] = -1, []
        for inventory in self.live.values():
            inventory.meter.clear()

    def _eager_calls(self) -> int:
        """The eager calls that did not go through an entry."""
        return self.eager.laps + self.untimed_eager_calls

    def timed(self) -> tuple[int, float, float]:
        """How many eager calls were timed, their seconds, and the part of those that went to guards."""
        seconds = max(self.eager.seconds - self.compiling_while_eager, 0.0)
        return self.eager.laps, seconds, self.guards_while_eager

    def estimate(self, eager_calls: int) -> tuple[float, float]:
        """The seconds of so many eager calls, and the part of those that went to guards."""
        (laps, seconds, guards), (early_laps, early_seconds, early_guards) = self.timed(), self.warm_up
        untimed = (eager_calls - laps) / max(laps - early_laps, 1)
        return seconds + untimed * max(seconds - early_seconds, 0.0), guards + untimed * (
            guards - early_guards
        )

    def guard_seconds(self) -> float:
        live = sum(it.meter.nanoseconds for it in list(self.live.values()))
        return (self._dropped.nanoseconds + live) * 1e-9

    @property
    def is_idle(self) -> bool:
        was_called = self.unchecked_calls or self._eager_calls() or self._dropped.checks
        has_hits = any(it.meter.calls for it in list(self.live.values()))
        return not (was_called or has_hits or any(self.phases.values()))

    def count_stock_hit(self, ends_at: Break | None, _variables: object) -> None:
        self.unchecked_calls += 1
        if ends_at:
            self.breaks[ends_at].calls += 1

    def drop(self, entry: _core.Entry) -> None:
        inventory, names = self.live.pop(entry), ObjectNames()
        inventory.add_to(self._dropped, names)
        if inventory.meter.calls > self._busiest_dropped[0]:
            self._busiest_dropped = inventory.meter.calls, list(inventory.guards(names))

    def _why_eager(self) -> dict[str, Any] | None:
        if (skip := self.skip) is None:
            return None
        name = self.function.name
        why = {"cause": skip.cause, "reason": skip.of(name).reason, "at": as_data(skip.at)}
        return why | {"used_up_by": skip.used_up_by(name)}

    def report(self, names: ObjectNames) -> dict[str, Any]:
        totals, (most_calls, guards), busiest = copy.deepcopy(self._dropped), self._busiest_dropped, None
        for inventory in list(self.live.values()):
            inventory.add_to(totals, names)
            if inventory.meter.calls >= most_calls:
                most_calls, busiest = inventory.meter.calls, inventory
        guards = guards if busiest is None else list(busiest.guards(names))
        calls, fast = totals.checks + self.unchecked_calls + self._eager_calls(), totals.fast_checks
        eager_calls = self._eager_calls() + totals.eager_hits
        return {
            "name": self.function.name,
            "defined_at": as_data(self.function.defined_at),
            "calls": calls,
            "entries": self.entries,
            "fallback_entries": self.fallback_entries,
            "recompiles": self.recompiles,
            "abandoned_recompiles": self.abandoned_recompiles,
            "eager_calls": eager_calls,
            "eager_seconds": self.estimate(eager_calls)[0],
            "why_eager": self._why_eager(),
            "compile_seconds": sum(self.phases.values()),
            "compile_phases": dict(self.phases),
            "guard_seconds": totals.nanoseconds * 1e-9,
            "fast_share": fast / totals.checks if totals.checks else None,
            "fast_check_seconds": totals.fast_nanoseconds * 1e-9 / fast if fast else None,
            "graph_breaks": [
                it._asdict() | {"at": as_data(it.at), "inside": as_data(it.inside)} | dataclasses.asdict(cost)
                for it, cost in sorted(totals.breaks.items(), key=lambda item: -item[1].seconds)[:_MOST_ROWS]
            ],
            "compiles": list(self.compiles),
            "backward_compiles": list(self.backward_compiles),
            "loads": list(self.loads),
            "cache_notes": list(self.cache_notes)[-_MOST_ROWS:],
            **_guard_costs(totals, guards),
        }


def _guard_costs(measures: Measures, guards: list[dict[str, Any]]) -> dict[str, Any]:
    scale = 1e-9 / max(measures.sampled_calls, 1)
    counts = collections.Counter(guard["module"] for guard in guards)
    modules = sorted({*counts, *measures.modules}, key=lambda it: (-counts[it], it))
    return {
        "live_guards": [
            {"source": source, "check": check, "seconds": total * scale, "count": count}
            for source, check, total, count in _by_pattern(measures.live)
        ],
        "invalidations": [
            {"source": source, "cause": cause, "count": total}
            for source, cause, total, _ in _by_pattern(measures.invalidations)
        ],
        "modules": [
            {"module": it, "guards": counts[it], "seconds": measures.modules[it] * scale} for it in modules
        ],
        "guards": guards,
    }
