"""Keeps in sight the calls of code that Dynamo has given up on.

Dynamo marks such code, and PyTorch then runs it eagerly with no word to Python. Here a mark is in one of two
states.

- *Held*: PyTorch lacks it, so each eager call is a miss, and gets the answer that Dynamo gave. Such a call
can be
  timed or refused, but a miss costs about ten microseconds.
- *Counted*: PyTorch looks for an entry and never compiles. A guard that always fails counts the lookups, and
  those that no entry served were eager.
"""

import dataclasses
import types
import weakref
from typing import Any

from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo import eval_frame
from torch._dynamo.guards import GuardManagerWrapper

from tripguard import _core
from tripguard._dynamo.hooks import manifest, survey
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.runtime import entries
from tripguard._dynamo.runtime.trampolines import never_compile
from tripguard._stats import tally

_Action = frame_hooks._FrameAction
_Strategy = frame_hooks._FrameExecStrategy
# As they are before Tripguard patches them.
_set_strategy = frame_hooks.set_code_exec_strategy
_put_before_all_entries = frame_hooks._load_precompile_entry

HELD = _Action.DEFAULT
"""The action that PyTorch has for a frame whose mark is held."""
_KEY = "_tripguard_eager"
_NO_REGION = -1


class EagerCount:
    """The eager calls of one code object, while its mark is not held."""

    def __init__(self, code: types.CodeType) -> None:
        self._lookups = self._stock_hits = self._before_pause = 0
        self._start: int | None = None
        self._meters: list[_core.Meter] = []
        text = survey.explanation(["Tripguard counts the calls that run eagerly"], None)
        for entry in entries.live_entries(code):
            managed = entries.managed_entry(entry.guard_manager)
            if entries.region_of(entry) != _NO_REGION:
                continue
            if managed and managed.thin_root:
                self._meters.append(_core.Meter(managed.entry))
            else:
                entry.guard_manager.root.add_epilogue_lambda_guard(self._count_stock_hit, *text)
        manager = GuardManagerWrapper()
        manager.root.add_lambda_guard(self._count_lookup, *text)
        _put_before_all_entries(code, manager, code.replace())
        _core.new_epoch()
        tally.eager_counts.append(self)

    def _count_lookup(self, _variables: object) -> bool:
        if entries.current_region() == _NO_REGION:
            self._lookups += 1
        return False

    def _count_stock_hit(self, _variables: object) -> bool:
        self._stock_hits += not _core.is_serving_miss()  # Dynamo runs guards to explain a miss, too
        return True

    def _misses(self) -> int:
        return self._lookups - self._stock_hits - sum(it.calls for it in self._meters)

    @property
    def calls(self) -> int:
        return self._before_pause + (0 if self._start is None else max(self._misses() - self._start, 0))

    def resume(self) -> None:
        self._before_pause, self._start = self.calls, self._misses()

    def pause(self) -> None:
        self._before_pause, self._start = self.calls, None


@dataclasses.dataclass(eq=False)
class Mark:
    code: "weakref.ref[types.CodeType]"
    region: int
    answer: Any
    """Dynamo's, for one call."""
    note: Any
    """For reports."""
    count: EagerCount | None = None
    is_ours: bool = True
    """False once Tripguard has left the code to PyTorch or to the program."""

    def strategy(self, action: Any = None) -> Any:
        """Dynamo's, or that with another action for the frame itself. The frames below keep theirs."""
        own = self.answer.frame_exec_strategy
        return own if action is None else _Strategy(action, own.recursive_action)

    def answer_with(self, action: Any) -> Any:
        return dataclasses.replace(self.answer, frame_exec_strategy=self.strategy(action), apply_to_code=True)

    def set(self, action: Any = None) -> None:
        """Stop counting, and tell PyTorch. From Python, that can be done only for all regions at once."""
        if self.count:
            self.count.pause()
        if not (self.is_ours and (code := self.code())):
            return
        if self.region == _NO_REGION:
            _set_strategy(code, self.strategy(action))
        elif not is_past_limit(self.answer):
            _set_strategy(code, self.strategy() if action is None else _Strategy(action, _Action.DEFAULT))

    def count_from_now(self) -> Any:
        """Gives the answer to the miss that is under way. A region's mark could not be taken back, so it stays held."""
        if self.region != _NO_REGION or (code := self.code()) is None:
            return self.answer_with(HELD)
        self.count = self.count or EagerCount(code)
        self.count.resume()
        return self.answer_with(_Action.RUN_ONLY)


# Each lies in Dynamo's state for its code, and so goes when that is reset.
_marks: weakref.WeakSet[Mark] = weakref.WeakSet()
_installed: list[Patches] = []


def is_past_limit(outcome: Any) -> bool:
    return bool(outcome.frame_exec_strategy.cur_action == _Action.RUN_ONLY)


def find(frame_state: dict[str, Any]) -> Mark | None:
    mark: Mark | None = frame_state[_KEY].get(entries.current_region()) if _KEY in frame_state else None
    return mark if mark and mark.is_ours else None


def marked_codes() -> set[int]:
    return {id(it.code()) for it in list(_marks)}


def take(code: types.CodeType, frame_state: dict[str, Any], outcome: Any, note: object) -> Mark | None:
    """The mark in an outcome without compiled code, if it has one that can be kept from PyTorch."""
    region = entries.current_region()
    is_marked = outcome.apply_to_code and outcome.frame_exec_strategy.cur_action != _Action.DEFAULT
    if not (is_marked and _installed) or _forbids_misses():
        return None
    if not is_past_limit(outcome):
        # PyTorch would never again run the entries of skipped code, so they must not pass.
        here = [it for it in entries.live_entries(code) if entries.region_of(it) == region]
        found = [entries.managed_entry(it.guard_manager) for it in here]
        if not all(it and it.thin_root for it in found) or frame_hooks._debug_get_precompile_entries(code):
            return None
        for managed in filter(None, found):
            entries.drop(managed)
    mark = Mark(weakref.ref(code), region, dataclasses.replace(outcome, apply_to_code=False), note)
    frame_state.setdefault(_KEY, {})[region] = mark
    _marks.add(mark)
    return mark


def hold_those_past_the_limit() -> None:
    for mark in [] if _forbids_misses() else list(_marks):
        if is_past_limit(mark.answer):
            mark.set(HELD)


def _forbids_misses() -> bool:
    stance = eval_frame._stance
    return bool(stance.stance == "fail_on_recompile" or stance.skip_guard_eval_unsafe)


@never_compile
def _stance_set(original: Any, stance: Any) -> Any:
    """Some stances raise at a miss. PyTorch has Dynamo's own marks for as long as those last."""
    before, prior = _forbids_misses(), original(stance)
    for mark in list(_marks) if _forbids_misses() != before else ():
        mark.set(HELD if before else None)
    return prior


@never_compile
def _marked_by_the_program(original: Any, code: types.CodeType, strategy: Any) -> None:
    original(code, strategy)
    for mark in list(_marks):
        if mark.code() is code:
            mark.is_ours = False
            mark.set()


def _let_go() -> None:
    _installed.clear()
    for mark in list(_marks):
        mark.is_ours &= mark.region == _NO_REGION  # Dynamo will mark the code for the region again
        mark.set()
        mark.is_ours = False


def install(patches: Patches) -> None:
    patches.around(manifest.STANCE_SET, _stance_set)
    for row in manifest.STRATEGY_SET:
        patches.around(row, _marked_by_the_program)
    _installed.append(patches)
    patches.on_undo(_let_go)
