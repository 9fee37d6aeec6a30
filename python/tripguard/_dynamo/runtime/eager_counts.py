"""Counts the calls that run eagerly with no word to Python.

A guard that always fails, ahead of all entries, counts the lookups. One that always passes, at the end of
each entry, counts the hits. The other lookups were eager.
"""

import collections
import functools
import itertools
import operator
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo.guards import GuardManagerWrapper

from tripguard import _core
from tripguard._dynamo.hooks import survey
from tripguard._dynamo.runtime import entries

# As it is before Tripguard patches it. Where PyTorch lacks it, nothing is counted.
_put_before_all_entries: Any = getattr(frame_hooks, "_load_precompile_entry", None)

_TEXT = "Tripguard counts the calls that run eagerly"
_NO_REGION = -1
SAMPLE_PERIOD = 97
"""A prime, so that it does not fall in step with the program's loop."""


class _CountingGuard:
    """`check` always gives one answer, and counts its calls by the caller's region and thread.

    It is made of builtins, so it runs no bytecode. A signal's handler could run between two instructions,
    and PyTorch swallows what a guard raises, even a KeyboardInterrupt.
    """

    def __init__(self, *, answer: bool) -> None:
        self._answers: dict[tuple[int, bool, int], itertools.repeat[bool]] = collections.defaultdict(
            functools.partial(itertools.repeat, answer, sys.maxsize)
        )
        # Dynamo also runs guards to explain a miss, and those runs are no calls.
        parts: Any = entries.current_region, _core.is_serving_miss, threading.get_ident
        keys: Any = zip(*(iter(it, None) for it in parts), strict=False)
        self.answers: Iterator[bool] = map(next, map(self._answers.__getitem__, keys))

    def add_one(self) -> None:
        next(self._answers[entries.current_region(), False, threading.get_ident()])

    def by_thread(self, region: int) -> dict[int, int]:
        return {
            thread: sys.maxsize - operator.length_hint(left)
            for (where, is_explaining, thread), left in self._answers.copy().items()
            if where == region and not is_explaining
        }


class _NoEntry(GuardManagerWrapper):  # type: ignore[misc]
    """PyTorch lists it among the "precompiled guards" in the error of the stance `fail_on_recompile`."""

    def __str__(self) -> str:
        return f"(none: this is only where {_TEXT})"

    def check_verbose(self, _variables: object) -> str:
        return ""


class EagerCount:
    """The eager calls of one code object from one region, between each `resume` and `pause`.

    Another thread's last lookup may yet end in a hit, so it counts only once that thread has moved on.
    """

    def __init__(self, region: int) -> None:
        self._region, self._before_pause, self._calls = region, 0, 0
        self._start: int | None = None
        self._lookups, self._hits = _CountingGuard(answer=False), _CountingGuard(answer=True)
        self._is_in_place = False
        self._name = object()
        self._at_lookups: list[Callable[[], object]] = [bool] * SAMPLE_PERIOD

    def resume(self, code: types.CodeType) -> None:
        if self._start is not None:
            return
        if not self._is_in_place:
            self._is_in_place = True
            self._put_in_place(code)
        for entry in entries.live_entries(code):
            self.follow(entry.guard_manager, entries.region_of(entry))
        for entry in frame_hooks._debug_get_precompile_entries(code):
            self.follow(entry.guard_manager)
        self._start = self._misses(at_most=True)

    def _put_in_place(self, code: types.CodeType) -> None:
        actions = map(operator.call, itertools.chain.from_iterable(itertools.repeat(self._at_lookups)))
        answers = map(operator.itemgetter(0), zip(self._lookups.answers, actions, strict=False))
        manager = _NoEntry()
        manager.root.add_lambda_guard(functools.partial(next, answers), *survey.explanation([_TEXT], None))
        _put_before_all_entries(code, manager, code.replace())
        _core.new_epoch()

    def pause(self) -> None:
        self._before_pause, self._start = self.calls, None

    def follow(self, manager: Any, region: int = _NO_REGION) -> None:
        """Count the hits of an entry of this code. Those outside all regions serve every region."""
        if not self._is_in_place or region not in (self._region, _NO_REGION) or isinstance(manager, _NoEntry):
            return
        if self._name not in (counts := vars(manager).setdefault("_tripguard_counts", set())):
            counts.add(self._name)
            root = vars(manager).get("_tripguard_root") or manager.root
            check = functools.partial(next, self._hits.answers)
            root.add_epilogue_lambda_guard(check, *survey.explanation([_TEXT], None))

    def leave_out_this_miss(self) -> None:
        """Python has been told of it, and counts it if it runs."""
        if self._is_in_place:
            self._hits.add_one()

    def now_and_then(self, builtin: Callable[[], object] | None) -> None:
        """Have one lookup in `SAMPLE_PERIOD` call this."""
        self._at_lookups[-1] = builtin or bool

    def _misses(self, *, at_most: bool) -> int:
        if at_most:  # other threads go on between the two readings
            hits, lookups = self._hits.by_thread(self._region), self._lookups.by_thread(self._region)
            return sum(lookups.values()) - sum(hits.values())
        lookups, hits = self._lookups.by_thread(self._region), self._hits.by_thread(self._region)
        others = lookups.keys() - {threading.get_ident()}
        running = others and others & sys._current_frames().keys()
        misses = {thread: count - hits.get(thread, 0) for thread, count in lookups.items()}
        return sum(count - (count > 0 and thread in running) for thread, count in misses.items())

    def _total(self, *, at_most: bool) -> int:
        start = self._start
        return self._before_pause + (0 if start is None else self._misses(at_most=at_most) - start)

    @property
    def lookups(self) -> int:
        return sum(self._lookups.by_thread(self._region).values())

    @property
    def calls(self) -> int:
        """It never goes down."""
        self._calls = max(self._total(at_most=False), self._calls)
        return self._calls

    @property
    def calls_at_most(self) -> int:
        return max(self._total(at_most=True), self._calls)
