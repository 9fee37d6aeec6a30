"""Takes a function past stock's recompile limit, for as long as that costs few calls of the backend.

Only a trace can tell whether an entry needs the backend. So past the limit Dynamo still traces, and if the
graph is a new one after all, or the trace fails, it is made to give up just as stock would have.
"""

import copy
import dataclasses
from typing import Any

from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo import cache_size, config

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.recompiles.history import History, Miss, current
from tripguard._dynamo.runtime import entries
from tripguard._dynamo.variants import budget

MOST_USED_ONCE = 96
"""How many free entries in a row may go unused after their first call. A model needs one for each layer."""


def _used_once(history: History) -> int:
    """An entry that was made for a layer is not counted, since its value comes back when that layer does."""
    return sum(
        not (entry and entry.has_passed) and not (module and module()) for entry, module in history.recent
    )


def _is_default(name: str, value: int | None = None) -> bool:
    return bool((value or getattr(config, name)) == config._config[name].default)


def free_entries(miss: Miss | None) -> int:
    """How many of the function's entries do not count towards `accumulated_recompile_limit`."""
    return len(miss.history.free_ids) if miss and _is_default("accumulated_recompile_limit") else 0


def counted_entries(frame: Any, frame_state: dict[str, Any]) -> set[Any]:
    """The compile ids of the entries that stock would count towards this frame's `recompile_limit`."""
    variants, region = budget.variant_ids(frame_state), entries.current_region()
    listed = frame_hooks._debug_get_cache_entry_list(frame.f_code)
    here = (it for it in listed if it.compile_id not in variants and entries.region_of(it) == region)
    return {it.compile_id for it in here if cache_size._has_same_id_matched_objs(frame, it)}


def goes_past(miss: Miss, limit: int) -> bool:
    """Whether to go on where stock would give up."""
    history = miss.history
    if len(history.free_ids) >= config.accumulated_recompile_limit:
        return False
    alike = counted_entries(miss.frame, miss.frame_state)
    compiled, general = alike - history.free_ids, alike & history.general_ids
    # A limit that the user has set is one on all calls of the backend.
    is_lenient = _is_default("recompile_limit", limit)
    miss.may_compile = len(compiled - general if is_lenient else compiled) < limit
    miss.may_compile_general = len(general) < limit if is_lenient else miss.may_compile
    miss.is_past_limit = _used_once(history) < MOST_USED_ONCE
    return miss.is_past_limit


def _within_limits(original: Any, size: Any, compile_id: Any) -> Any:
    """`variants.budget` has already taken its entries out of the arguments."""
    verdict, miss = original(size, compile_id), current.get()
    if miss is None or miss.gives_up or not verdict[0]:
        return verdict
    free, in_all = free_entries(miss), copy.copy(size)
    in_all.num_cache_entries_with_same_id_matched_objs = 0
    in_all.num_cache_entries -= free
    in_all.total_cache_entries_all_regions -= free
    counted_id = dataclasses.replace(compile_id, frame_compile_id=compile_id.frame_compile_id - free)
    if original(in_all, counted_id)[0]:
        return verdict
    return (False, "") if goes_past(miss, config.recompile_limit) else verdict


def _compile(original: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
    if (miss := current.get()) is None or code is not miss.frame.f_code:
        return original(code, *args, **kwargs)
    miss.is_past_limit = False  # until Dynamo tests its limits
    try:
        outcome = original(code, *args, **kwargs)
        if outcome.guarded_code or not miss.is_past_limit:
            return outcome
    except Exception:
        if not miss.is_past_limit:
            raise
    miss.gives_up, miss.is_past_limit = True, False
    return original(code, *args, **kwargs)


def install(patches: Patches) -> None:
    patches.around(manifest.LIMIT_TESTED, _within_limits)
    patches.around(manifest.FRAME_COMPILED, _compile)
