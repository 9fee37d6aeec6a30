"""Reads the settings of PyTorch's lookup that have no getter, by trying what they do."""

from typing import Any

import torch
from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo.guards import GuardManagerWrapper, RootGuardManager
from torch._dynamo.types import GuardedCode, wrap_guarded_code
from torch._guards import CompileId

from tripguard._dynamo.hooks import survey

_TEXT = ["tripguard"], None


def runs_collectives() -> bool:
    hook = frame_hooks.set_guard_complete_hook(None)
    frame_hooks.set_guard_complete_hook(hook)
    return hook is not None


def keeps_a_fixed_order() -> bool:
    """Whether `_set_lru_cache(False)` is in force, going by the order of two throwaway entries."""

    def probe() -> None:
        pass

    def compile_nothing(frame: Any, *_: object) -> Any:
        manager, number = GuardManagerWrapper(), len(frame_hooks._debug_get_cache_entry_list(code))
        manager.root.add_lambda_guard(lambda _: False, *survey.explanation(*_TEXT))
        return wrap_guarded_code(
            GuardedCode(code.replace(), manager, CompileId(frame_id=0, frame_compile_id=number))
        )

    code = probe.__code__ = probe.__code__.replace()
    hook, callback = frame_hooks.set_guard_complete_hook(None), frame_hooks.set_eval_frame(compile_nothing)
    try:
        probe(), probe()  # type: ignore[func-returns-value]
    finally:
        frame_hooks.set_eval_frame(callback)
        frame_hooks.set_guard_complete_hook(hook)
    numbers = [entry.compile_id.frame_compile_id for entry in frame_hooks._debug_get_cache_entry_list(code)]
    frame_hooks.reset_code(code)
    return numbers == [0, 1]


def sees_dispatch_modes() -> bool:
    """Whether guards on this thread see the dispatch keys of Python's modes, or mask them."""
    key, key_set = torch._C.DispatchKey, torch._C.DispatchKeySet
    keys = key_set(key.Python) | key_set(key.PythonTLSSnapshot) | key_set(key.PythonDispatcher)
    root = RootGuardManager()
    root.add_dispatch_key_set_guard(keys, *survey.explanation(*_TEXT))
    return not root.get_leaf_guards()[0](keys - keys)
