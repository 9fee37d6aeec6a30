"""Follows the calls of code that Dynamo has given up on. See `src/dynamo/eager_calls.h`."""

import dataclasses
import functools
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from torch._C._dynamo import eval_frame as frame_hooks

from tripguard import _core
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.runtime import entries
from tripguard._dynamo.runtime.trampolines import never_compile
from tripguard._stats import tally

_Action = frame_hooks._FrameAction
_NO_REGION = -1


class EagerFrame(NamedTuple):
    """A call that is about to run eagerly. The names are those of a frame's fields."""

    f_code: types.CodeType
    f_locals: dict[str, Any]
    f_globals: dict[str, Any]


@dataclasses.dataclass(eq=False)
class Mark:
    """Dynamo's decision to compile no more of one code object, in one region of `isolate_recompiles`."""

    code: "weakref.ref[types.CodeType]"
    backend: object
    note: Any
    """Whatever the reports want to remember about the decision."""
    count: _core.EagerCount

    def listen(self, listener: Callable[["Mark", EagerFrame], object], period: int) -> None:
        """Have every `period`th call go to `listener` instead of the count, or none if that is 0.

        The listener may raise to refuse the call. What it returns is kept until the call ends.
        """
        self.count.listen(functools.partial(_tell, listener, weakref.ref(self)), period)


def _tell(listener: Callable[[Mark, EagerFrame], object], mark: "weakref.ref[Mark]", *frame: Any) -> object:
    return (alive := mark()) and listener(alive, EagerFrame(*frame))


# Dynamo's state for a code object owns that code's marks, so they go when it is reset.
_marks: weakref.WeakSet[Mark] = weakref.WeakSet()
_installed: list[Patches] = []


def is_past_limit(outcome: Any) -> bool:
    return bool(outcome.frame_exec_strategy.cur_action == _Action.RUN_ONLY)


def marks() -> list[Mark]:
    return list(_marks)


def take(
    code: types.CodeType, frame_state: dict[str, Any], outcome: Any, backend: object, note: object
) -> Mark | None:
    """Start to count the code's eager calls, if this outcome of a miss gives up on it for good."""
    strategy, region = outcome.frame_exec_strategy, entries.current_region()
    if not (_installed and outcome.apply_to_code) or strategy.cur_action == _Action.DEFAULT:
        return None
    # A region has a limit of its own, but shares what is skipped outside all regions.
    is_shared = region == _NO_REGION and not is_past_limit(outcome)
    count = _core.EagerCount(code, None if is_shared else region, strategy.recursive_action == _Action.SKIP)
    mark = Mark(weakref.ref(code), backend, note, count)
    frame_state.setdefault("_tripguard_marks", []).append(mark)
    _marks.add(mark)
    tally.eager_counts.add(count)
    weakref.finalize(mark, _end_count, count, mark.code).atexit = False
    return mark


@never_compile
def _end_count(count: _core.EagerCount, code: "weakref.ref[types.CodeType]") -> None:
    if count in tally.eager_counts:
        count.stop(code())
        tally.end_count(count)


@never_compile
def _marked_by_the_program(original: Any, code: types.CodeType, strategy: Any) -> None:
    """Stop counting a code's eager calls once the program sets its strategy: now it wants them."""
    original(code, strategy)
    for mark in marks():
        if mark.code() is code:
            _end_count(mark.count, mark.code)


def install(patches: Patches) -> None:
    patches.wrap(manifest.STANCE_APPLIED, _core.watching_callbacks)
    for row in manifest.STRATEGY_SET:
        patches.around(row, _marked_by_the_program)
    _core.connect_evaluator(frame_hooks.set_eval_frame, frame_hooks.get_eval_frame_callback)
    _core.count_eager_calls(entries.current_region)
    patches.on_undo(functools.partial(_core.count_eager_calls, None))
    _installed.append(patches)
    patches.on_undo(_installed.clear)
