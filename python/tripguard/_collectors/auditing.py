"""Finds the calls at which stock PyTorch would have run stale code.

It builds stock's own guards beside each entry, and simulates stock's cache with them: an entry is added only
when stock would have compiled, and a lookup takes the most recently used entry that passes. A call is stale
if the entry that stock takes fails Tripguard's guards. So a change keeps counting after Tripguard has
recompiled.
"""

import collections
import dataclasses
import functools
import threading
import types
from collections.abc import Callable
from typing import Any

from tripguard import _core
from tripguard._collectors import lines, recompiles
from tripguard._collectors.breaks import Skip
from tripguard._collectors.functions import Function
from tripguard._collectors.observers import Miss, Observer
from tripguard._collectors.phases import Clock
from tripguard._collectors.stock_guards import Assumption, Differences, StockBackendCache, StockGuards
from tripguard._dynamo import assumptions
from tripguard._dynamo.hooks.attachment import Attachment
from tripguard._dynamo.runtime.entries import ManagedEntry
from tripguard._dynamo.variants import budget
from tripguard._phrases.values import summary
from tripguard._reports.grouping import grouped
from tripguard._reports.records import Change, Line
from tripguard._reports.wording import GRAPH

_MOST_FINDINGS = 1000


@dataclasses.dataclass(eq=False)
class _StockEntry:
    """An entry as stock would have had it."""

    managed: ManagedEntry
    guards: StockGuards
    assumptions: list[Assumption]
    wrong_from_the_start: list[Change]
    """Not empty if stock's backend would have reused a cached graph that is wrong for every call."""


@dataclasses.dataclass
class _StockCache:
    code: types.CodeType
    backend: object
    entries: list[_StockEntry] = dataclasses.field(default_factory=list)

    def find(self, variables: dict[str, Any]) -> _StockEntry | None:
        return next((it for it in self.entries if it.guards.passes(variables)), None)

    def put_first(self, stock_entry: _StockEntry) -> None:
        self.entries = [stock_entry, *(other for other in self.entries if other is not stock_entry)]


class _Compiling(threading.local):
    stock_entry: _StockEntry | None = None
    stock_would_compile = False
    problem = unseen = ""


class Auditor(Observer):
    feature = "audit"

    def __init__(self, on_news: Callable[[], None]) -> None:
        self._on_news = on_news
        self._caches: dict[int, list[_StockCache]] = {}
        self._compiling = _Compiling()
        self._differences = Differences()  # Dynamo traces one frame at a time
        self._backend_cache = StockBackendCache()
        self._calls: collections.Counter[Function] = collections.Counter()
        self._findings: dict[object, dict[str, Any]] = {}
        self._stale_calls = 0
        self._why_off: str | None = None
        self._unaudited: dict[str, str] = {}
        self._meters: dict[_core.Entry, _core.Meter] = {}

    def attach(self, attachment: Attachment) -> None:
        attachment.attach(self.feature, self._differences.attach)
        attachment.attach(self.feature, self._backend_cache.attach)
        self._why_off = attachment.why_off(self.feature) or attachment.why_off("assembly")

    def missed(self, miss: Miss) -> None:
        cache = self._cache(miss, make=False)
        self._compiling.stock_would_compile = not self._judge(cache, miss.function, miss.variables, None)
        self._compiling.stock_entry = None
        self._backend_cache.changes = []

    def eager_period(self, frame: Any) -> int:
        return int(any(it.entries for it in self._caches.get(id(frame.f_code), ())))

    def running_eagerly(self, frame: Any, skip: Skip, backend: object) -> None:
        if backend is None:
            return
        miss = Miss.of(frame, backend)
        if (cache := self._cache(miss, make=False)).entries:
            self._judge(cache, miss.function, miss.variables, None)

    def guarded(self, managed: ManagedEntry, output_graph: Any, build: Callable[[Any], None]) -> None:
        record = assumptions.of(output_graph)
        self._compiling.unseen = "; ".join(filter(None, (*record.unseen, record.departures.unknown)))
        try:
            guards = StockGuards(output_graph, build, self._differences.unguarded)
        except Exception as error:  # `served` reports it
            self._compiling.problem = f"stock's guards could not be built: {summary(error)}"
        else:
            assumed, wrong = list(self._differences.assumptions.values()), self._backend_cache.changes
            self._compiling.stock_entry = _StockEntry(managed, guards, assumed, wrong)
        self._differences.clear()

    def served(self, miss: Miss, manager: Any, managed: ManagedEntry | None, clock: Clock) -> None:
        stock_entry, self._compiling.stock_entry = self._compiling.stock_entry, None
        function, uses_randomness = miss.function, bool(self._differences.assumptions)
        self._differences.clear()
        if manager is None:
            has_failed = miss.skip and miss.skip.cause != "limit" and clock.compile_id
            if has_failed and self._compiling.stock_would_compile:
                # Stock would fail too, and skip this code from now on.
                self._cache(miss, make=False).entries.clear()
            if uses_randomness:
                self._give_up(function, "it runs eagerly, for a random generator that stock would replay")
            return
        if self._why_off:
            self._give_up(function, f"the audit is off: {self._why_off}")
            return
        if managed is None or stock_entry is None or stock_entry.managed is not managed:
            self._give_up(function, self._compiling.problem if managed else "it stayed on PyTorch's guards")
            return
        if not manager._tripguard_strict:
            self._give_up(function, "it was compiled under enable(strict=False)")
        elif self._compiling.unseen:
            self._give_up(function, self._compiling.unseen)
        cache = self._cache(miss, make=True)
        if self._compiling.stock_would_compile:
            self._calls[function] += not cache.entries
            cache.put_first(stock_entry)
            if wrong := stock_entry.wrong_from_the_start:
                self._stale_calls += 1
                self._note(function, (managed.entry, (), tuple(wrong)), lambda: wrong)
        listener = functools.partial(self._called, cache, function, stock_entry)
        if managed.thin_root is None:
            managed.call_on_stock_hit(listener)
        else:
            meter = self._meters[managed.entry] = _core.Meter(managed.entry)
            meter.set_listener(listener)
        self._on_news()

    def dropped(self, managed: ManagedEntry) -> None:
        """The simulated entry stays, since stock may not guard the object whose death dropped this one."""
        if meter := self._meters.pop(managed.entry, None):
            meter.set_listener(None)

    def lost_guards(self, function: str | None, reason: str) -> None:
        self._unaudited[function or "the compiled functions"] = reason
        self._on_news()

    def replayed(self, captured_at: Line | None, changes: list[Change]) -> None:
        graph = Function(GRAPH, captured_at or Line("<unknown>", 0, ""), 0)
        self._calls[graph] += 1
        if changes:
            self._stale_calls += 1
            self._note(graph, tuple(changes), lambda: changes)

    def reset(self) -> None:
        self._caches.clear()

    def forked(self) -> None:
        self._stale_calls = 0
        for noted in (self._calls, self._findings, self._unaudited):
            noted.clear()

    def report(self) -> dict[str, Any]:
        return {
            "calls": self._calls.total(),
            "stale_calls": self._stale_calls,
            "findings": list(self._findings.values()),
            "unaudited": dict(self._unaudited),
        }

    def _give_up(self, function: Function, reason: str) -> None:
        self._unaudited.setdefault(function.name, reason)
        self._on_news()

    def _cache(self, miss: Miss, *, make: bool) -> _StockCache:
        for cache in self._caches.get(id(miss.code), ()):
            if cache.backend is miss.backend or cache.backend == miss.backend:
                return cache
        cache = _StockCache(miss.code, miss.backend)
        if make:
            self._caches.setdefault(id(miss.code), []).append(cache)
        return cache

    def _called(
        self, cache: _StockCache, function: Function, stock_entry: _StockEntry, variables: dict[str, Any]
    ) -> None:
        if not self._judge(cache, function, variables, stock_entry):
            cache.put_first(stock_entry)  # stock compiles now what Tripguard compiled earlier

    def _judge(
        self, cache: _StockCache, function: Function, variables: dict[str, Any], running: _StockEntry | None
    ) -> bool:
        """Simulate one call on stock, and record it if it is stale. False if stock would compile."""
        if budget.is_below_a_variant():  # stock would be running the original, whose call has been judged
            return True
        if cache.entries:
            self._calls[function] += 1
        if (taken := cache.find(variables)) is None:
            return False
        cache.put_first(taken)
        managed = taken.managed
        failures = [] if taken is running else managed.built.failures(variables)
        broken = [change for assumption in taken.assumptions if (change := assumption(variables))]
        broken += taken.wrong_from_the_start
        if failures or broken:
            self._stale_calls += 1
            described = recompiles.changes_of(managed, failures, function, variables)
            cause = managed.entry, tuple(failure[:3] for failure in failures), tuple(broken)
            self._note(function, cause, lambda: [*described, *broken])
        return True

    def _note(self, function: Function, cause: object, describe: Callable[[], list[Change]]) -> None:
        called_at, call = lines.caller(), self._calls[function]
        key = function, called_at, cause
        if finding := self._findings.get(key):
            finding.update(calls=finding["calls"] + 1, last_call=call)
        elif len(self._findings) < _MOST_FINDINGS:
            changes, omitted = grouped(describe())
            self._findings[key] = {
                "function": function.name,
                "defined_at": dataclasses.asdict(function.defined_at),
                "called_at": called_at and dataclasses.asdict(called_at),
                "calls": 1,
                "first_call": call,
                "last_call": call,
                "changes": [dataclasses.asdict(change) for change in changes],
                "omitted": omitted,
            }
            self._on_news()
