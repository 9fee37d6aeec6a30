"""Keeps in sight the calls of code that Dynamo has given up on.

Dynamo marks such code, and PyTorch then runs it eagerly with no word to Python. Here a mark is in one of two
states.

- *Held*: PyTorch lacks it, so each eager call is a miss, and gets the answer that Dynamo gave. Such a call
  can be timed or refused, but a miss costs about ten microseconds.
- *Counted*: PyTorch looks for an entry and never compiles.

In either state, `eager_counts` counts the eager calls that Python is not told of.

A mark for one region of `isolate_recompiles` reaches PyTorch only as the answer to a miss. So once it is no
longer held, it is there for good, and has to be Dynamo's own.
"""

import dataclasses
import functools
import types
import weakref
from typing import Any

from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo import eval_frame

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.runtime import entries, lookup_settings
from tripguard._dynamo.runtime.eager_counts import EagerCount
from tripguard._dynamo.runtime.trampolines import never_compile
from tripguard._stats import tally

_Action = frame_hooks._FrameAction
_Strategy = frame_hooks._FrameExecStrategy
_set_strategy = frame_hooks.set_code_exec_strategy  # as it is before Tripguard patches it

_HELD = _Action.DEFAULT
_KEY = "_tripguard_eager"
_NO_REGION = -1


@dataclasses.dataclass(eq=False)
class Mark:
    code: "weakref.ref[types.CodeType]"
    region: int
    answer: Any
    """Dynamo's, for one call."""
    note: Any
    """For reports."""
    count: EagerCount
    is_held: bool = True
    is_sampled: bool = False
    """Whether it is held now and then while it is counted, so that a report sees some of the calls."""
    is_ours: bool = True
    """False once Tripguard has left the code to PyTorch or to the program for good."""
    lookups_at_enable: int | None = None
    """If it is past the limit, and Tripguard has been disabled since it was made."""

    def strategy(self, action: Any = None) -> Any:
        """Dynamo's, or that with another action for the frame itself. The frames below keep theirs."""
        own = self.answer.frame_exec_strategy
        return own if action is None else _Strategy(action, own.recursive_action)

    def _answer_with(self, action: Any) -> Any:
        return dataclasses.replace(self.answer, frame_exec_strategy=self.strategy(action), apply_to_code=True)

    def settle(self) -> None:
        """Bring PyTorch and the count in line with the state of the mark and with the stance."""
        code, is_limit = self.code(), is_past_limit(self.answer)
        if code and self.is_ours and _installed and (is_limit or self.region == _NO_REGION):
            self._count(code)
        else:
            self.count.pause()
        self.count.now_and_then(None)
        # The program may have skipped the code while Tripguard was disabled. A lookup shows that it has not.
        if not (code and self.is_ours) or self.lookups_at_enable == self.count.lookups:
            return
        is_dynamos = _forbids_misses() or not _installed
        if self.region == _NO_REGION:
            action = _HELD if self.is_held else _Action.RUN_ONLY
            _set_strategy(code, self.strategy(None if is_dynamos else action))
            if self.is_sampled and not is_dynamos:
                self.count.now_and_then(functools.partial(_set_strategy, code, self.strategy(_HELD)))
        elif not is_limit:  # from Python, PyTorch can be told only for all regions at once
            _set_strategy(code, self.strategy() if is_dynamos else _Strategy(_HELD, _Action.DEFAULT))

    def _count(self, code: types.CodeType) -> None:
        if eval_frame._stance.skip_guard_eval_unsafe:  # no hit is seen, and a miss raises
            self.count.pause()
        else:
            self.count.resume(code)

    def can_be_counted(self) -> bool:
        """For the miss that is under way."""
        return is_past_limit(self.answer) or entries.current_region() == _NO_REGION

    def hold(self) -> Any:
        """Gives the answer to the miss that is under way."""
        self.is_held |= entries.current_region() == self.region
        return self._answer_with(_HELD)

    def count_from_now(self, *, is_sampled: bool) -> Any:
        """Gives the answer to the miss that is under way."""
        if not self.can_be_counted():
            self.is_ours = self.region == _NO_REGION
            return self._answer_with(None)
        if (self.is_held, self.is_sampled) != (False, is_sampled):
            self.is_held, self.is_sampled = False, is_sampled
            self.settle()
        return self._answer_with(_Action.RUN_ONLY)


# Each lies in Dynamo's state for its code, and so goes when that is reset.
_marks: weakref.WeakSet[Mark] = weakref.WeakSet()
_installed: list[Patches] = []


def is_past_limit(outcome: Any) -> bool:
    return bool(outcome.frame_exec_strategy.cur_action == _Action.RUN_ONLY)


def find(frame_state: dict[str, Any]) -> Mark | None:
    if (marks := frame_state.get(_KEY)) is None:
        return None
    mark: Mark | None = marks.get(entries.current_region())
    if mark is None and (mark := marks.get(_NO_REGION)) and is_past_limit(mark.answer):
        return None  # a region has a limit of its own, but shares what is skipped outside all regions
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
        here = [it for it in entries.live_entries(code) if region in (_NO_REGION, entries.region_of(it))]
        found = [entries.managed_entry(it.guard_manager) for it in here]
        if not all(it and it.thin_root for it in found) or frame_hooks._debug_get_precompile_entries(code):
            return None
        if any(entries.region_of(it) != region for it in here):  # releases differ on whether those still run
            return None
        if here and lookup_settings.runs_collectives():  # a lookup among entries waits for the other ranks
            return None
        for managed in filter(None, found):
            entries.drop(managed)
    answer, count = dataclasses.replace(outcome, apply_to_code=False), EagerCount(region)
    mark = frame_state.setdefault(_KEY, {})[region] = Mark(weakref.ref(code), region, answer, note, count)
    _marks.add(mark)
    tally.eager_counts.add(count)
    weakref.finalize(mark, _end_count, count).atexit = False
    if mark.can_be_counted():
        count.resume(code)
    return mark


@never_compile
def _end_count(count: EagerCount) -> None:
    count.now_and_then(None)
    count.pause()
    tally.end_count(count)


def entry_made(code: types.CodeType, manager: Any, region: int) -> None:
    """A new entry may serve a region that is past its limit."""
    for mark in list(_marks):
        if mark.code() is code:
            mark.count.follow(manager, region)


def hold_those_past_the_limit() -> list[Mark]:
    """Gives them all. Some of their calls may still be only counted, as in a region or under a stance."""
    marks = [it for it in list(_marks) if it.is_ours and is_past_limit(it.answer)]
    for mark in marks:
        if mark.region == _NO_REGION:
            mark.is_held = True
            mark.settle()
    return marks


def _settle_all() -> None:
    """Those outside all regions come last, since the others may overwrite them."""
    for mark in sorted(_marks, key=lambda it: -it.region):
        mark.settle()


def _forbids_misses() -> bool:
    stance = eval_frame._stance
    return bool(stance.stance == "fail_on_recompile" or stance.skip_guard_eval_unsafe)


@never_compile
def _stance_set(original: Any, stance: Any) -> Any:
    """Some stances raise at a miss. PyTorch has Dynamo's own marks for as long as those last."""
    before = _forbids_misses(), eval_frame._stance.skip_guard_eval_unsafe
    prior = original(stance)
    if (_forbids_misses(), eval_frame._stance.skip_guard_eval_unsafe) != before:
        _settle_all()
    return prior


@never_compile
def _marked_by_the_program(original: Any, code: types.CodeType, strategy: Any) -> None:
    original(code, strategy)
    for mark in list(_marks):
        if mark.code() is code:
            mark.is_ours = False
            mark.settle()


@never_compile
def _precompiled(original: Any, code: types.CodeType, manager: Any, compiled: types.CodeType) -> None:
    original(code, manager, compiled)
    entry_made(code, manager, _NO_REGION)


def _let_go() -> None:
    _installed.clear()
    for mark in list(_marks):
        # Dynamo will skip the code for the region again.
        mark.is_ours &= mark.region == _NO_REGION or is_past_limit(mark.answer)
    _settle_all()


def _take_back() -> None:
    for mark in list(_marks):
        if is_past_limit(mark.answer):
            mark.lookups_at_enable = mark.count.lookups
    _settle_all()


def install(patches: Patches) -> None:
    patches.around(manifest.STANCE_SET, _stance_set)
    for row in manifest.STRATEGY_SET:
        patches.around(row, _marked_by_the_program)
    patches.around(manifest.PRECOMPILED_LOADED, _precompiled)
    _installed.append(patches)
    patches.on_undo(_let_go)
    _take_back()
