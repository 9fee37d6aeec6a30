"""Keeps in sight the calls of code that Dynamo has given up on.

Dynamo marks such code, and PyTorch then runs it eagerly with no word to Python. Here a mark is in one of two
states.

- *Held*: PyTorch lacks it, so each eager call is a miss, and gets the answer that Dynamo gave. Such a call
  can be timed or refused, but a miss costs about ten microseconds.
- *Counted*: PyTorch looks for an entry and never compiles. See `eager_counts`.

A mark for one region of `isolate_recompiles` reaches PyTorch only as the answer to a miss. So once it is no
longer held, it is there for good, and has to be Dynamo's own.
"""

import dataclasses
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

_Action = frame_hooks._FrameAction
_Strategy = frame_hooks._FrameExecStrategy
_set_strategy = frame_hooks.set_code_exec_strategy  # as it is before Tripguard patches it

HELD = _Action.DEFAULT
"""The action that PyTorch has for a frame whose mark is held."""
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
        if self.count and (self.region == _NO_REGION or not self.is_ours):
            self.count.pause()
        if not (self.is_ours and (code := self.code())):
            return
        if self.region == _NO_REGION:
            _set_strategy(code, self.strategy(action))
        elif not is_past_limit(self.answer):
            _set_strategy(code, self.strategy() if action is None else _Strategy(action, _Action.DEFAULT))

    def can_be_counted(self) -> bool:
        """For the miss that is under way."""
        return is_past_limit(self.answer) or entries.current_region() == _NO_REGION

    def count_from_now(self) -> Any:
        """Gives the answer to the miss that is under way."""
        if not self.can_be_counted() or (code := self.code()) is None:
            self.is_ours = self.region == _NO_REGION
            return self.answer_with(None)
        self.count = self.count or EagerCount(code, self.region)
        self.count.resume()
        return self.answer_with(_Action.RUN_ONLY)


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
    mark = Mark(weakref.ref(code), region, dataclasses.replace(outcome, apply_to_code=False), note)
    frame_state.setdefault(_KEY, {})[region] = mark
    _marks.add(mark)
    return mark


def hold_those_past_the_limit() -> list[Mark]:
    """Gives those that go on being counted, as they cannot be held again."""
    marks = [it for it in list(_marks) if it.is_ours and is_past_limit(it.answer)]
    for mark in [] if _forbids_misses() else marks:
        mark.set(HELD)
    return [it for it in marks if it.region != _NO_REGION]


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
