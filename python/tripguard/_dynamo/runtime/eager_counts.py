"""Counts the calls that find no entry in code for which PyTorch only looks up, and never compiles.

A guard that always fails, ahead of all entries, counts the lookups. Those that no entry served were eager.
"""

import collections
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo.guards import GuardManagerWrapper

from tripguard import _core
from tripguard._dynamo.hooks import survey
from tripguard._dynamo.runtime import entries
from tripguard._stats import tally

# As it is before Tripguard patches it. Where PyTorch lacks it, nothing is counted.
_put_before_all_entries: Any = getattr(frame_hooks, "_load_precompile_entry", None)


class _CountingGuard:
    """`check` always gives one answer, and counts its calls by what `key()` is at the time.

    It is made of builtins, so it runs no bytecode. A signal's handler could run between two instructions,
    and PyTorch swallows what a guard raises, even a KeyboardInterrupt.
    """

    def __init__(self, key: Callable[[], object], *, answer: bool) -> None:
        self._answers: dict[object, itertools.repeat[bool]] = collections.defaultdict(
            functools.partial(itertools.repeat, answer, sys.maxsize)
        )
        self.check = functools.partial(next, map(next, map(self._answers.__getitem__, iter(key, None))))

    def calls(self, key: object) -> int:
        return sys.maxsize - operator.length_hint(self._answers[key])


class EagerCount:
    """The eager calls of one code object in one region, between each `resume` and `pause`."""

    def __init__(self, code: types.CodeType, region: int) -> None:
        self._region, self._before_pause = region, 0
        self._start: int | None = None
        self._lookups = _CountingGuard(entries.current_region, answer=False)
        # Dynamo also runs guards to explain a miss, and those runs are no hits.
        self._stock_hits = _CountingGuard(_core.is_serving_miss, answer=True)
        self._meters: list[_core.Meter] = []
        text = survey.explanation(["Tripguard counts the calls that run eagerly"], None)
        for entry in entries.live_entries(code):
            managed = entries.managed_entry(entry.guard_manager)
            if entries.region_of(entry) != region:
                continue
            if managed and managed.thin_root:
                self._meters.append(_core.Meter(managed.entry))
            else:
                entry.guard_manager.root.add_epilogue_lambda_guard(self._stock_hits.check, *text)
        manager = GuardManagerWrapper()
        manager.root.add_lambda_guard(self._lookups.check, *text)
        _put_before_all_entries(code, manager, code.replace())
        _core.new_epoch()
        tally.eager_counts.append(self)

    def _misses(self) -> int:
        hits = self._stock_hits.calls(False) + sum(it.calls for it in self._meters)
        return self._lookups.calls(self._region) - hits

    @property
    def calls(self) -> int:
        return self._before_pause + (0 if self._start is None else max(self._misses() - self._start, 0))

    def resume(self) -> None:
        self._before_pause, self._start = self.calls, self._misses()

    def pause(self) -> None:
        self._before_pause, self._start = self.calls, None
