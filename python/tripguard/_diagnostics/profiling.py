"""Collects a profile: it gives each entry a meter, and notes each compile."""

import collections
import copy
import dataclasses
import time
from collections.abc import Callable
from typing import Any

from tripguard import _core
from tripguard._diagnostics.functions import Function
from tripguard._diagnostics.inventory import Inventory, Measures
from tripguard._diagnostics.observers import Miss, Observer
from tripguard._dynamo.runtime.entries import ManagedEntry
from tripguard._explain.values import ObjectNames
from tripguard._reports import grouping
from tripguard._reports.records import Line

_MOST_COMPILES = 256
_MOST_ROWS = 50


@dataclasses.dataclass
class _Totals:
    """Of the entries that have been read."""

    checks: int = 0
    fast_checks: int = 0
    nanoseconds: int = 0
    fast_nanoseconds: int = 0
    measures: Measures = dataclasses.field(default_factory=Measures)

    def add(self, meter: _core.Meter, inventory: Inventory) -> None:
        self.checks += meter.calls
        self.fast_checks += meter.fast_calls
        self.nanoseconds += meter.nanoseconds
        self.fast_nanoseconds += meter.fast_nanoseconds
        inventory.add_to(self.measures)


def _by_pattern(counts: collections.Counter[tuple[str, str]]) -> list[tuple[str, str, int, int]]:
    """The source, the label, the sum, and the number of sources; the largest sum first."""
    groups: dict[tuple[str, str], dict[str, int]] = {}
    for (source, label), count in counts.items():
        groups.setdefault((grouping.pattern(source), label), {})[source] = count
    rows = [
        (grouping.common_source(list(group)), label, sum(group.values()), len(group))
        for (_, label), group in groups.items()
    ]
    return sorted(rows, key=lambda row: -row[2])[:_MOST_ROWS]


class _Record:
    """One function. Once an entry is dropped, only text and numbers are kept of it."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.misses = self.stock_hits = self.entries = self.fallback_entries = self.recompiles = 0
        self.compile_seconds = 0.0
        self.compiles: collections.deque[dict[str, Any]] = collections.deque(maxlen=_MOST_COMPILES)
        self.live: dict[_core.Entry, tuple[ManagedEntry, _core.Meter]] = {}
        self._dropped = _Totals()
        self._busiest_dropped: tuple[int, list[dict[str, Any]]] = -1, []

    def count_stock_hit(self, _variables: object) -> None:
        self.stock_hits += 1

    def drop(self, entry: _core.Entry) -> None:
        managed, meter = self.live.pop(entry)
        inventory = Inventory(managed.built, self.function, meter, ObjectNames())
        self._dropped.add(meter, inventory)
        if meter.calls > self._busiest_dropped[0]:
            self._busiest_dropped = meter.calls, list(inventory.guards())

    def report(self, names: ObjectNames) -> dict[str, Any]:
        totals, (most_calls, guards), busiest = copy.deepcopy(self._dropped), self._busiest_dropped, None
        for managed, meter in list(self.live.values()):
            inventory = Inventory(managed.built, self.function, meter, names)
            totals.add(meter, inventory)
            if meter.calls >= most_calls:
                most_calls, busiest = meter.calls, inventory
        guards = guards if busiest is None else list(busiest.guards())
        measures, fast = totals.measures, totals.fast_checks
        scale = 1e-9 / max(measures.sampled_calls, 1)
        counts = collections.Counter(guard["module"] for guard in guards)
        modules = sorted({*counts, *measures.modules}, key=lambda it: (-counts[it], it))
        return {
            "name": self.function.name,
            "defined_at": dataclasses.asdict(self.function.defined_at),
            "calls": totals.checks + self.misses + self.stock_hits,
            "entries": self.entries,
            "fallback_entries": self.fallback_entries,
            "recompiles": self.recompiles,
            "compile_seconds": self.compile_seconds,
            "guard_seconds": totals.nanoseconds * 1e-9,
            "fast_share": fast / totals.checks if totals.checks else None,
            "fast_check_seconds": totals.fast_nanoseconds * 1e-9 / fast if fast else None,
            "compiles": list(self.compiles),
            "live_guards": [
                {"source": source, "check": check, "seconds": total * scale, "count": count}
                for source, check, total, count in _by_pattern(measures.live)
            ],
            "invalidations": [
                {"source": source, "cause": cause, "count": total}
                for source, cause, total, _ in _by_pattern(measures.invalidations)
            ],
            "modules": [
                {"module": it, "guards": counts[it], "seconds": measures.modules[it] * scale}
                for it in modules
            ],
            "guards": guards,
        }


class Profiler(Observer):
    def __init__(self, began: float, on_news: Callable[[], None]) -> None:
        """`began` is when the program did, by `time.time()`."""
        self._began = time.perf_counter() - (time.time() - began)
        self._on_news = on_news
        self._records: dict[tuple[str, Line], _Record] = {}
        _core.set_profile(True)

    def served(self, miss: Miss, manager: Any, managed: ManagedEntry | None, seconds: float) -> None:
        if manager is None and miss.recompile is None:
            return
        recompile, function = miss.recompile, miss.function
        record = self._records.setdefault((function.name, function.defined_at), _Record(function))
        record.misses += 1
        record.entries += manager is not None
        record.fallback_entries += manager is not None and not (managed and managed.thin_root)
        record.recompiles += recompile is not None
        record.compile_seconds += seconds
        first: Any = {"outcome": "compiled", "called_at": None, "changes": [], "omitted": 0}
        told = dataclasses.asdict(recompile) if recompile else first
        times = {"at": miss.began - self._began, "seconds": seconds}
        record.compiles.append(times | {name: told[name] for name in first})
        if managed is not None and managed.thin_root is None:
            managed.call_on_stock_hit(record.count_stock_hit)
        elif managed is not None:
            record.live[managed.entry] = managed, _core.Meter(managed.entry)
        self._on_news()

    def dropped(self, managed: ManagedEntry) -> None:
        for record in list(self._records.values()):
            if managed.entry in record.live:
                record.drop(managed.entry)

    def report(self) -> dict[str, Any]:
        names = ObjectNames()
        functions = [record.report(names) for record in list(self._records.values())]
        return {"functions": sorted(functions, key=lambda it: -it["compile_seconds"] - it["guard_seconds"])}
