"""Real functions that stand in front of native callables.

PyTorch, `inspect`, `pickle` and method binding all want a function. Dynamo must never compile these.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo import eval_frame, trace_rules

from tripguard import _core

Function = TypeVar("Function", bound=Callable[..., Any])

_set_strategy = frame_hooks.set_code_exec_strategy


def for_compiled_function(native: Callable[..., Any]) -> Callable[..., Any]:
    def compile_wrapper(*args: Any, **kwargs: Any) -> Any:
        return native(*args, **kwargs)

    _core.skip_trampoline(compile_wrapper)
    return compile_wrapper


def for_wrapper_module(native: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return native(self, *args, **kwargs)

    _core.skip_trampoline(__call__)
    return __call__


WRAPPER_CODE = for_compiled_function(print).__code__


def never_compile(function: Function) -> Function:
    """Keep Dynamo out of a function and of all that it calls."""
    skip = frame_hooks._FrameAction.SKIP
    _set_strategy(function.__code__, frame_hooks._FrameExecStrategy(skip, skip))
    return function


@functools.cache
def hide_from_dynamo() -> None:
    """For good, since wrappers outlive `disable()`.

    Compiled code can reach any of Tripguard's patches, say by calling `torch.compile` itself, as compiled
    autograd does. Dynamo skips PyTorch's own frames there, and so must skip ours.
    """
    # `trace_rules.add` builds a long pattern anew, so it is called just once.
    home = Path(__file__).parents[2]
    packages = ("_diagnostics", "_dynamo", "_explain", "_torch", "_engine")
    trace_rules.SKIP_DIRS.extend(f"{(home / it).as_posix()}/" for it in packages)
    trace_rules.add("tripguard._plugin")
    eval_frame.skip_code(WRAPPER_CODE)
    eval_frame.skip_code(for_wrapper_module(print).__code__)
