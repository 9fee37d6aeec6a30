"""Keeps the engine in step with what else can change PyTorch's lookup, or break into a check."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo import eval_frame
from torch.utils import _python_dispatch

from tripguard import _core
from tripguard._dynamo import entries
from tripguard._dynamo.patches import Patches

Function = Callable[..., Any]

# The settings under which PyTorch's lookup does more than take the most recently used entry that passes.
_unusual_lookup: set[str] = set()

os.register_at_fork(after_in_child=_core.after_fork)


def _then(action: Callable[..., object]) -> Callable[[Function], Function]:
    def wrap(original: Function) -> Function:
        @functools.wraps(original)
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            result = original(*arguments, **keywords)
            action(*arguments, **keywords)
            return result

        _never_compile(wrapper)
        return wrapper

    return wrap


def _never_compile(function: Any) -> None:
    skip = frame_hooks._FrameAction.SKIP
    frame_hooks.set_code_exec_strategy(function.__code__, frame_hooks._FrameExecStrategy(skip, skip))


def _set_unusual(setting: str, unusual: bool) -> None:
    (_unusual_lookup.add if unusual else _unusual_lookup.discard)(setting)
    _core.set_lookup_is_plain(not _unusual_lookup)


def _deferred_while_checking(original: Function) -> Function:
    """A reset frees the list that PyTorch's lookup is walking."""

    @functools.wraps(original)
    def reset() -> None:
        if not _core.defer_while_checking(original):
            original()

    _never_compile(reset)
    return reset


def _eager_while_checking(original: Function) -> Function:
    """PyTorch holds a lock around each check, so a compiled call from inside one must not check again."""

    @functools.wraps(original)
    def callback_from_stance(callback: object) -> object:
        return None if _core.is_checking() else original(callback)

    return callback_from_stance


def install(patches: Patches) -> None:
    hook = frame_hooks.set_guard_complete_hook(None)
    frame_hooks.set_guard_complete_hook(hook)
    _set_unusual("collectives", hook is not None)
    on_hook = _then(lambda hook: _set_unusual("collectives", hook is not None))
    on_new_entries = _then(lambda *_, **__: _core.new_epoch())
    patches.wrap(frame_hooks, "set_guard_complete_hook", on_hook)
    patches.wrap(frame_hooks, "_set_lru_cache", _then(lambda on: _set_unusual("order", not on)))
    patches.wrap(frame_hooks, "_load_precompile_entry", on_new_entries)
    patches.wrap(frame_hooks, "_reset_precompile_entries", on_new_entries)
    for owner in (frame_hooks, eval_frame):
        patches.wrap(owner, "set_code_exec_strategy", _then(entries.on_strategy))

    _core.set_modes_visible(_python_dispatch._is_in_any_mode_without_ignore_compile_internals)
    patches.wrap(
        _python_dispatch, "set_is_in_mode_without_ignore_compile_internals", _then(_core.set_modes_visible)
    )

    patches.wrap(eval_frame, "_callback_from_stance", _eager_while_checking)
    patches.wrap(torch._dynamo, "reset", _deferred_while_checking)
    patches.wrap(torch._dynamo, "reset_code_caches", _deferred_while_checking)
