"""Detects code that a warmed-up function reaches for the first time, for `no_recompiles(eager=False)`."""

import copy
import sys
import threading
import types
from typing import Any

from torch._dynamo import convert_frame, eval_frame, trace_rules

from tripguard import _core
from tripguard._collectors import breaks
from tripguard._dynamo.runtime import eager_frames
from tripguard._dynamo.strict.framework.assembly import written_code

_DYNAMOS_NAMES = ("__compiled_fn_", "__resume_at_")


class _FirstCalls(threading.local):
    def __init__(self) -> None:
        self.timer = _core.Timer()


_first_calls = _FirstCalls()


def keeping(answer: Any, kept: object) -> Any:
    """A copy of a miss's result that keeps `kept` alive. PyTorch drops it when the frame returns."""
    answer = copy.copy(answer)
    answer._tripguard_kept = kept, vars(answer).get("_tripguard_kept")
    return answer


def as_first_call(answer: Any) -> Any:
    return keeping(answer, _core.Lap(_first_calls.timer))


def was_given_to_compile(code: types.CodeType) -> bool:
    """Whether the program has passed a function with this code to `torch.compile`."""
    return code in eval_frame.always_optimize_code_objects and not trace_rules.check(code)


def _is_below_a_graph_break() -> bool:
    frame: types.FrameType | None = sys._getframe()
    skipped = {id(it.code()) for it in eager_frames.marks()}
    while frame is not None:
        if id(frame.f_code) in skipped or any(it.startswith(_DYNAMOS_NAMES) for it in frame.f_code.co_names):
            return True
        frame = frame.f_back
    return False


def is_late(frame: Any) -> bool:
    """For a frame without entries: whether Dynamo will trace it, inside a call of a warm function."""
    code = frame.f_code
    if _first_calls.timer.is_running or was_given_to_compile(code):
        return False
    if written_code(code) is code and not _is_below_a_graph_break():
        return False
    # Dynamo skips these without tracing.
    is_passed_over = trace_rules.check(code) or breaks.is_generator(code) or code.co_name == "__setattr__"
    return not is_passed_over and bool(convert_frame.has_tensor_in_frame(frame))
