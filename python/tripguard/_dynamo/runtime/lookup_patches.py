"""Patches that tell the engine when PyTorch's lookup changes, and that keep a running check safe."""

import os
import types
from collections.abc import Callable
from typing import Any

from torch._C._dynamo import eval_frame as frame_hooks

from tripguard import _core
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.runtime import entries, lookup_settings
from tripguard._dynamo.runtime.trampolines import never_compile

Function = Callable[..., Any]

# The settings under which PyTorch's lookup does more than take the most recently used entry that passes.
_unusual_lookup: set[str] = set()

os.register_at_fork(after_in_child=_core.after_fork)


def _then(action: Callable[..., object]) -> Callable[[Function], Function]:
    def wrap(original: Function) -> Function:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            result = original(*arguments, **keywords)
            action(*arguments, **keywords)
            return result

        return never_compile(wrapper)

    return wrap


def _set_unusual(setting: str, unusual: bool) -> None:
    (_unusual_lookup.add if unusual else _unusual_lookup.discard)(setting)
    _core.set_lookup_is_plain(not _unusual_lookup)


def _deferred_while_checking(original: Function) -> Function:
    """Put off a reset until no check is running, since it frees the list that PyTorch's lookup walks."""

    def reset() -> None:
        if not _core.defer_while_checking(original):
            original()

    return never_compile(reset)


def install(patches: Patches) -> None:
    _set_unusual("collectives", lookup_settings.runs_collectives())
    _set_unusual("order", lookup_settings.keeps_a_fixed_order())
    on_hook = _then(lambda hook: _set_unusual("collectives", hook is not None))
    on_new_entries = _then(lambda *_, **__: _core.new_epoch())
    patches.wrap(manifest.COLLECTIVES_SET, on_hook)
    patches.wrap(manifest.ORDER_SET, _then(lambda on: _set_unusual("order", not on)))
    patches.wrap(manifest.PRECOMPILED_LOADED, on_new_entries)
    patches.wrap(manifest.PRECOMPILED_RESET, on_new_entries)
    for row in manifest.STRATEGY_SET:
        patches.wrap(row, _then(lambda code, _: entries.leave_to_stock_lookup(code)))

    debugger = getattr(frame_hooks, "get_bytecode_debugger_callback", types.NoneType)  # it came with 2.12
    _core.set_has_debugger(debugger() is not None)
    patches.wrap(manifest.DEBUGGER_SET, _then(lambda callback: _core.set_has_debugger(callback is not None)))
    patches.wrap(manifest.MODE_ENTERED, _then(_core.set_modes_visible))

    patches.wrap(manifest.STANCE_APPLIED, _core.eager_while_checking)
    patches.wrap(manifest.RESET, _deferred_while_checking)
    patches.wrap(manifest.CACHES_RESET, _deferred_while_checking)
