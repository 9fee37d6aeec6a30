"""Counters for users."""

import collections
import dataclasses
from typing import Any

from tripguard import _core


@dataclasses.dataclass
class Tally:
    """What the Python side counts."""

    entries: int = 0
    loaded_entries: int = 0
    saved_entries: int = 0
    rejected_entries: int = 0
    unsaveable_entries: int = 0
    recompiles: int = 0
    shared_graphs: int = 0
    generalised_sources: int = 0
    compile_seconds: float = 0.0
    eager_calls: int = 0
    eager_counts: set[Any] = dataclasses.field(default_factory=set)
    """Native counters, whose `calls` are eager calls that are not yet in `eager_calls`."""
    fallbacks: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    unknown_wrappers: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def end_count(self, count: Any) -> None:
        """Add a native counter's calls to the total, and drop the counter."""
        calls = count.calls
        self.eager_counts -= {count}
        self.eager_calls += calls

    def all_eager_calls(self) -> int:
        counts, calls = [*self.eager_counts], self.eager_calls
        return calls + sum(it.calls for it in counts)


tally = Tally()


@dataclasses.dataclass(frozen=True)
class Stats:
    """Totals since the process began. Subtract two readings to measure a stretch of a program."""

    entries: int
    """Cache entries compiled while Tripguard was enabled, the fallback entries included."""
    fallback_entries: int
    """Entries that were left on PyTorch's own guards."""
    fallback_causes: dict[str, int]
    """The fallback entries by cause."""
    checks: int
    """Times that the engine was asked whether compiled code fits a call."""
    fast_checks: int
    """Checks answered from witnesses and the live guards alone."""
    invalidations: dict[str, int]
    """Witnesses that a change has ended, by what changed: `dict`, `type`, `object` or `tensor`."""
    direct_calls: int
    """Calls that went from the native wrapper straight to the compiled code."""
    stepped_aside: dict[str, int]
    """Times that a shortcut left the work to PyTorch, by reason."""
    loaded_entries: int = 0
    """Entries that came from the cache on disk, with no tracing. They are not among `entries`."""
    saved_entries: int = 0
    """Entries that were written to the cache on disk."""
    rejected_entries: int = 0
    """Saved entries that did not fit, so that their function was compiled again."""
    unsaveable_entries: int = 0
    """Entries that were compiled while the cache on disk was on, and could not be saved."""
    recompiles: int = 0
    """Entries that were compiled because no existing entry of their function fitted the call."""
    eager_calls: int = 0
    """Calls that ran eagerly, past a limit on recompiles or in a frame that Dynamo could not compile."""
    compile_seconds: float = 0.0
    """Time spent on compiling and on loading compiled code, backward graphs included."""
    shared_graphs: int = 0
    """Entries that took the code of an equal graph, with no call of the backend."""
    generalised_sources: int = 0
    """Values that kept changing, and whose entries have stopped guarding them."""


Stats.__module__ = "tripguard"


def stats() -> Stats:
    """Return what Tripguard has done so far."""
    counters = _core.counters()
    return Stats(
        entries=tally.entries,
        fallback_entries=tally.fallbacks.total(),
        fallback_causes=dict(tally.fallbacks),
        checks=counters["checks"],
        fast_checks=counters["fast_checks"],
        invalidations=counters["invalidations"],
        direct_calls=counters["direct_calls"],
        stepped_aside={**counters["asides"], "unknown_wrapper": tally.unknown_wrappers.total()},
        loaded_entries=tally.loaded_entries,
        saved_entries=tally.saved_entries,
        rejected_entries=tally.rejected_entries,
        unsaveable_entries=tally.unsaveable_entries,
        recompiles=tally.recompiles,
        eager_calls=tally.all_eager_calls(),
        compile_seconds=tally.compile_seconds,
        shared_graphs=tally.shared_graphs,
        generalised_sources=tally.generalised_sources,
    )
