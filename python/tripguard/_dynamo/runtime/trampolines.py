"""Real functions that stand in front of native callables.

PyTorch, `inspect`, `pickle` and method binding all want a function. Dynamo must never compile these.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo import eval_frame

from tripguard import _core
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches, target_of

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


def hide_from_dynamo(patches: Patches) -> None:
    """Make Dynamo skip Tripguard's frames, as it skips PyTorch's own.

    Compiled code can reach any of our patches, say by calling `torch.compile`, as compiled autograd does.
    What outlives `disable()` is marked on its own code, as by `never_compile`.
    """
    home = Path(__file__).parents[2]
    parts = ["_collectors/", "_dynamo/", "_phrases/", "_torch/", "_engine/", "_objects/", "_graphs/"]
    parts += ["_compiles.py", "_plugin.py"]
    compile_pattern = target_of(manifest.SKIPPED_PATTERN_MADE)
    patches.on_undo(compile_pattern)
    patches.extend(manifest.SKIPPED_FOLDERS, [f"{home.as_posix()}/{it}" for it in parts])
    compile_pattern()
    eval_frame.skip_code(WRAPPER_CODE)
    eval_frame.skip_code(for_wrapper_module(print).__code__)
