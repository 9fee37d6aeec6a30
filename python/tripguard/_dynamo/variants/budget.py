"""Keeps variants out of Dynamo's counts, and gives them a budget of their own."""

import collections
import contextvars
import copy
import dataclasses
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo import cache_size, config, pgo
from torch._dynamo.types import ConvertFrameReturn

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches, first_line, report_failure, target_of
from tripguard._dynamo.runtime import entries
from tripguard._dynamo.runtime.entries import ManagedEntry, managed_entry
from tripguard._dynamo.variants import strict_misses
from tripguard._dynamo.variants.strict_misses import StrictMiss

_FIRST_PATIENCE = 8
_MOST_WAITING = 256
_Action = frame_hooks._FrameAction


class _Shapes(dict[Any, Any]):
    """A copy of Dynamo's record of the sizes that each function has seen, made as it is read."""

    def __init__(self, stock: dict[Any, Any]) -> None:
        self._stock = stock

    def __missing__(self, function: object) -> Any:
        return self.setdefault(function, copy.deepcopy(self._stock.get(function)) or pgo.CodeState())


@dataclasses.dataclass(eq=False)
class VariantGroup:
    """The variants of one original, or those of a function that is reached only through variants."""

    compile_ids: set[Any] = dataclasses.field(default_factory=set)
    failed_compiles: int = 0
    limit: int = 0
    """`recompile_limit` as it was inside the last compile, where `torch.compile` may have set its own."""
    shapes: _Shapes | None = None
    labels: set[str | None] = dataclasses.field(default_factory=set)
    """The strict guards that have failed."""
    waiting: collections.Counter[object] = dataclasses.field(default_factory=collections.Counter)
    """Past the budget: how many calls each change has run eagerly."""
    patience: int = _FIRST_PATIENCE

    def is_over_budget(self, frame: Any) -> bool:
        limit = max(self.limit, config.recompile_limit)
        if self.failed_compiles + len(self.compile_ids) < limit:
            return False
        spent = self.failed_compiles + _count_alike(frame, _entries_among(frame.f_code, self.compile_ids))
        return spent >= limit or len(self.compile_ids) >= config.accumulated_recompile_limit

    def has_waited_enough(self, change: object) -> bool:
        """Count an eager call, and say whether to compile its change now. Each compile doubles the wait."""
        if len(self.waiting) >= _MOST_WAITING:
            self.waiting = collections.Counter(dict(self.waiting.most_common(_MOST_WAITING // 2)))
        self.waiting[change] += 1
        if self.waiting[change] <= self.patience:
            return False
        self.waiting.clear()
        self.patience *= 2
        return True


@dataclasses.dataclass
class _FunctionState:
    """The variants of one function. This lies in Dynamo's state for its code, and goes with its entries."""

    compile_ids: set[Any] = dataclasses.field(default_factory=set)
    without_original: VariantGroup = dataclasses.field(default_factory=VariantGroup)


@dataclasses.dataclass
class Attempt:
    """One miss, on its way through Dynamo."""

    frame: Any
    state: _FunctionState
    group: VariantGroup | None
    """The group that the new variant joins. None for a miss that stock would have had too."""
    cause: StrictMiss | None
    """The original, and its strict guards that fail. None if the function has no original."""
    is_unrelated: bool = False
    """Whether stock would compile this same entry for the call, so that it also serves outside variants."""
    reached_tracing: bool = False
    conditions: list[Callable[[dict[str, Any]], bool]] = dataclasses.field(default_factory=list)
    runs_eagerly: bool = False
    hidden_error: str | None = None
    """What Dynamo would have raised to the caller."""
    warning: str | None = None
    """Why the function now runs eagerly, if the user should hear of it."""
    outer: "Attempt | None" = None


_attempt = contextvars.ContextVar[Attempt | None]("attempt", default=None)
"""The miss being compiled. It is not thread-local, since greenlets can take turns to compile on a thread."""


def current_variant() -> Attempt | None:
    """The variant that this thread is compiling."""
    return attempt if (attempt := _attempt.get()) and attempt.group else None


def variant_ids(frame_state: dict[str, Any]) -> set[Any]:
    """The compile ids of a function's variants."""
    return getattr(frame_state.get("_tripguard"), "compile_ids", set())


def _entries_among(code: types.CodeType, compile_ids: set[Any]) -> list[Any]:
    """The code's cache entries that have these ids, including dead ones, since Dynamo counts those."""
    return [it for it in frame_hooks._debug_get_cache_entry_list(code) if it.compile_id in compile_ids]


def _count_alike(frame: Any, among: Iterable[Any]) -> int:
    """How many entries match the same objects by identity as this frame. Dynamo's limit is per such set."""
    return sum(cache_size._has_same_id_matched_objs(frame, it) for it in among)


def _codes_up_to_a_variant() -> list[types.CodeType]:
    """The code objects on the stack, from here up to the nearest variant. Empty if none is running."""
    addresses, codes = entries.variant_codes.values, []
    frame: types.FrameType | None = sys._getframe() if addresses else None
    while frame and id(frame.f_code) not in addresses:
        codes.append(frame.f_code)
        frame = frame.f_back
    return codes if frame else []


def is_below_a_variant(_variables: object = None) -> bool:
    return bool(_codes_up_to_a_variant())


def classify(frame: Any, frame_state: dict[str, Any], backend: object) -> Attempt:
    state = frame_state.get("_tripguard") or frame_state.setdefault("_tripguard", _FunctionState())
    try:
        cause = strict_misses.find(frame, backend)
    except Exception as error:
        report_failure("variants", error)
        cause = None
    if cause:
        group = cause.original.variants = cause.original.variants or VariantGroup()
        group.labels |= cause.labels
        return Attempt(frame, state, group, cause)
    # The original cannot have inlined what is called from inside a disabled function.
    is_unrelated = target_of(manifest.DISABLE_WRAPPER) in (between := _codes_up_to_a_variant())
    return Attempt(frame, state, state.without_original if between else None, None, is_unrelated)


def must_run_eagerly(attempt: Attempt) -> bool:
    group, cause = attempt.group, attempt.cause
    if group is None or not group.is_over_budget(attempt.frame):
        return False
    if cause and not group.waiting:
        attempt.warning = "it keeps changing, and has used up its recompiles"
    return not group.has_waited_enough(cause and cause.change)


def eager_call() -> Any:
    """Dynamo's answer for a call that is to run eagerly, and leave no mark on its function."""
    # `fullgraph` raises after a call in which no frame was compiled. Its count can be set only from -1.
    set_count = getattr(frame_hooks, "set_fullgraph_compiled_frame_count", None)
    if set_count and (count := set_count(-1)) >= 0:
        set_count(count + 1)
    strategy = frame_hooks._FrameExecStrategy(_Action.SKIP, _Action.RUN_ONLY)
    return ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=False)


def begin(attempt: Attempt) -> None:
    attempt.outer = _attempt.get()
    _attempt.set(attempt)


def end(attempt: Attempt, outcome: Any, error: BaseException | None) -> Any:
    """Finish an attempt. Returns the outcome that Dynamo is to act on, or None to let the error through."""
    _attempt.set(attempt.outer)
    group, guarded = attempt.group, outcome and outcome.guarded_code
    if group is None or (error and not (attempt.reached_tracing and isinstance(error, Exception))):
        return outcome
    if guarded:
        group.compile_ids.add(guarded.compile_id)
        if not attempt.is_unrelated:
            entries.variant_codes[guarded.code] = True
        _evict_oldest(attempt, group)
    elif attempt.reached_tracing or attempt.cause:
        group.failed_compiles += attempt.reached_tracing
        attempt.hidden_error, outcome = first_line(error) if error else None, eager_call()
    if attempt.hidden_error and attempt.cause:
        attempt.warning = f"the code no longer compiles ({attempt.hidden_error})"
    return outcome


def adopt(attempt: Attempt, outcome: Any) -> None:
    """Count a variant that has been loaded from disk, as if it had been compiled."""
    assert attempt.group is not None
    attempt.state.compile_ids.add(outcome.guarded_code.compile_id)
    attempt.group.limit = max(attempt.group.limit, config.recompile_limit)
    begin(attempt)
    end(attempt, outcome, None)


def _evict_oldest(attempt: Attempt, group: VariantGroup) -> None:
    """Drop the least recently used variant, if the new one is past the budget."""
    alive = [it for it in _entries_among(attempt.frame.f_code, group.compile_ids) if it.code is not None]
    alike = [managed_entry(it.guard_manager) for it in alive if _count_alike(attempt.frame, [it])]
    if len(alike) >= group.limit and any(alike):
        entries.evict(max(filter(None, reversed(alike)), key=_age))


def _age(variant: ManagedEntry) -> int:
    """A variant's rank by last use, from the engine's list: direct calls do not reorder PyTorch's."""
    return variant.cache.entries.index(variant.entry) if variant.cache else -1


def _within_limits(original: Any, size: Any, compile_id: Any) -> Any:
    if (attempt := _attempt.get()) is None or attempt.reached_tracing:
        return original(size, compile_id)
    attempt.reached_tracing, variant_ids = True, attempt.state.compile_ids
    if attempt.group:
        variant_ids.add(compile_id)
        attempt.group.limit = config.recompile_limit
        return False, ""
    everywhere = _entries_among(attempt.frame.f_code, variant_ids)
    here = [it for it in everywhere if entries.region_of(it) == entries.current_region()]
    size = copy.copy(size)
    size.num_cache_entries -= len(here)
    size.num_cache_entries_with_same_id_matched_objs -= _count_alike(attempt.frame, here)
    if hasattr(size, "total_cache_entries_all_regions"):
        size.total_cache_entries_all_regions -= len(everywhere)
    number = compile_id.frame_compile_id - len(variant_ids)
    return original(size, dataclasses.replace(compile_id, frame_compile_id=number))


def _shapes_seen(original: Any) -> Any:
    if (attempt := _attempt.get()) is None or (group := attempt.group) is None:
        return original()
    if group.shapes is None:
        group.shapes = _Shapes(original())
    return group.shapes


def install(patches: Patches) -> None:
    patches.around(manifest.LIMIT_TESTED, _within_limits)
    patches.around(manifest.SHAPES_SEEN, _shapes_seen)
