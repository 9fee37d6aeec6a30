"""Keeps in sight the calls of code that Dynamo has given up on.

Dynamo marks such code, and PyTorch then runs it eagerly with no word to Python. Here the mark is held back:
each of those calls is a miss, and gets the answer that Dynamo gave. Only the part of the mark that is about
the frames below goes to PyTorch.
"""

import dataclasses
import types
import weakref
from typing import Any

from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo import eval_frame

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.runtime import entries
from tripguard._dynamo.runtime.trampolines import never_compile

_Action = frame_hooks._FrameAction
_Strategy = frame_hooks._FrameExecStrategy
_set_strategy = frame_hooks.set_code_exec_strategy

_KEY = "_tripguard_eager"
_NO_REGION = -1


@dataclasses.dataclass(eq=False)
class Mark:
    code: "weakref.ref[types.CodeType]"
    region: int
    answer: Any
    """Dynamo's, for one call."""
    is_past_limit: bool
    note: Any
    """For reports."""
    is_held: bool = True


# Each lies in Dynamo's state for its code, and so goes when that is reset.
_marks: weakref.WeakSet[Mark] = weakref.WeakSet()
_installed: list[Patches] = []


def is_past_limit(outcome: Any) -> bool:
    return bool(outcome.frame_exec_strategy.cur_action == _Action.RUN_ONLY)


def find(frame_state: dict[str, Any]) -> Mark | None:
    if (marks := frame_state.get(_KEY)) is None:
        return None
    mark: Mark | None = marks.get(entries.current_region())
    if mark is None and (mark := marks.get(_NO_REGION)) and mark.is_past_limit:
        return None  # a region has a limit of its own
    return mark if mark and mark.is_held else None


def held_codes() -> set[int]:
    return {id(it.code()) for it in list(_marks) if it.is_held}


def hold(code: types.CodeType, frame_state: dict[str, Any], outcome: Any, note: object) -> Any:
    """Take the mark, if there is one, out of an outcome without compiled code. Return what is left."""
    strategy, region = outcome.frame_exec_strategy, entries.current_region()
    is_marked = outcome.apply_to_code and strategy.cur_action != _Action.DEFAULT
    if not (is_marked and _installed) or _forbids_misses():
        return outcome
    if not is_past_limit(outcome):
        # PyTorch would never again run the entries of skipped code, so they must not pass.
        here = [it for it in entries.live_entries(code) if region in (_NO_REGION, entries.region_of(it))]
        found = [entries.managed_entry(it.guard_manager) for it in here]
        if not all(it and it.thin_root for it in found):
            return outcome
        for managed in filter(None, found):
            entries.drop(managed)
    answer = dataclasses.replace(outcome, apply_to_code=False)
    mark = frame_state.setdefault(_KEY, {})[region] = Mark(
        weakref.ref(code), region, answer, is_past_limit(outcome), note
    )
    _marks.add(mark)
    return dataclasses.replace(
        outcome, frame_exec_strategy=_Strategy(_Action.DEFAULT, strategy.recursive_action)
    )


def _forbids_misses() -> bool:
    stance = eval_frame._stance
    return bool(stance.stance == "fail_on_recompile" or stance.skip_guard_eval_unsafe)


def _tell_pytorch(*, all_of_it: bool) -> None:
    """Only a mark for all regions can be set from Python."""
    for mark in list(_marks):
        if mark.is_held and (code := mark.code()):
            strategy = mark.answer.frame_exec_strategy
            if mark.region == _NO_REGION:
                action = strategy.cur_action if all_of_it else _Action.DEFAULT
                _set_strategy(code, _Strategy(action, strategy.recursive_action))
            elif not mark.is_past_limit:
                _set_strategy(code, strategy if all_of_it else _Strategy(_Action.DEFAULT, _Action.DEFAULT))


@never_compile
def _stance_set(original: Any, stance: Any) -> Any:
    """Some stances raise at a miss. PyTorch has the marks for as long as those last."""
    before, prior = _forbids_misses(), original(stance)
    if _forbids_misses() != before:
        _tell_pytorch(all_of_it=not before)
    return prior


@never_compile
def _marked_by_the_program(original: Any, code: types.CodeType, strategy: Any) -> None:
    original(code, strategy)
    for mark in list(_marks):
        mark.is_held &= mark.code() is not code


def _let_go() -> None:
    _installed.clear()
    for mark in list(_marks):
        mark.is_held &= mark.region == _NO_REGION  # Dynamo will mark the code for the region again
    _tell_pytorch(all_of_it=True)
    for mark in list(_marks):
        mark.is_held = False


def install(patches: Patches) -> None:
    patches.around(manifest.STANCE_SET, _stance_set)
    for row in manifest.STRATEGY_SET:
        patches.around(row, _marked_by_the_program)
    _installed.append(patches)
    patches.on_undo(_let_go)
