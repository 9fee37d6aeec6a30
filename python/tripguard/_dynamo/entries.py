"""Puts the engine in charge of a cache entry, and lets go when PyTorch drops that entry.

PyTorch's cache entry reads `guard_manager.root` once, and keeps a raw pointer. For that moment the root is a
thin one, whose only guard is the engine's. All else sees the stock tree, which explains recompiles.
"""

import dataclasses
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.guards import CheckFunctionManager, GuardManagerWrapper, RootGuardManager

from tripguard import _core
from tripguard._dynamo import feeding, misses, observers, recording, support, tensors, writers
from tripguard._dynamo.draft import Draft, Note
from tripguard._dynamo.patches import Patches
from tripguard._engine.builder import Built
from tripguard._stats import tally
from tripguard._warnings import warn_once

innermost_backend = getattr(eval_frame, "innermost_backend", None) or functools.partial(
    eval_frame.innermost_fn, unaltered_fn_attr="_torchdynamo_orig_backend"
)


@dataclasses.dataclass
class Takeover:
    """The engine's side of one cache entry."""

    entry: _core.Entry
    built: Built[Note]
    code: "weakref.ref[types.CodeType]"
    kept_alive: list[object]
    stock_root: Any
    owner: "weakref.ref[Any]"
    """The CheckFunctionManager that built the guards."""
    thin_root: Any = None
    cache: _core.Cache | None = None
    needs_stock_lookup: bool = False
    journal_time: int | None = None
    """When it was compiled, if writes to what it reads have been followed since."""


# A thin root may be running when its entry is dropped.
_dropped_while_checking: list[Takeover] = []


def takeover_of(manager: object) -> Takeover | None:
    takeover = vars(manager).get("_tripguard")
    return takeover if isinstance(takeover, Takeover) else None


def live_entries(code: types.CodeType) -> list[Any]:
    """PyTorch's entries for this code. They must not be kept: nothing keeps their memory valid."""
    return [entry for entry in frame_hooks._debug_get_cache_entry_list(code) if entry.code is not None]


def rivals(code: types.CodeType, backend: object, region: int) -> list[Any]:
    """The entries that PyTorch's lookup would choose among."""
    return [
        entry
        for entry in live_entries(code)
        if getattr(entry, "isolate_recompiles_id", -1) == region
        and (entry.backend is backend or entry.backend == backend)
    ]


def _taking_all_by_position(code: types.CodeType) -> types.CodeType:
    """The native call path has bound the arguments already, to check them."""
    packing = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
    count = code.co_argcount + code.co_kwonlyargcount + (code.co_flags & packing).bit_count()
    flat = code.replace(
        co_argcount=count, co_posonlyargcount=0, co_kwonlyargcount=0, co_flags=code.co_flags & ~packing
    )
    eval_frame.skip_code(flat)
    return flat


def _on_cache_entry(manager: Any, cache_entry: Any) -> None:
    """PyTorch sets this attribute when it makes the entry, and clears it when it drops the entry."""
    vars(manager)["cache_entry"] = cache_entry
    takeover = takeover_of(manager)
    if takeover is None:
        return
    _core.new_epoch()
    if not _core.checks_running():
        _dropped_while_checking.clear()
    manager.root = takeover.stock_root
    if cache_entry is None:
        del manager._tripguard
        for observer in observers.observers:
            observer.dropped(takeover)
        takeover.entry.retire()
        # Otherwise the finalisers of guarded classes keep the owner's stock tree for as long as they live.
        if owner := takeover.owner():
            vars(owner).pop("guard_manager", None)
        if _core.checks_running():
            _dropped_while_checking.append(takeover)
    elif code := takeover.code():
        region = getattr(cache_entry, "isolate_recompiles_id", -1)
        others = (takeover_of(it.guard_manager) for it in rivals(code, cache_entry.backend, region))
        takeover.cache = next((it.cache for it in others if it and it.cache), None) or _core.Cache()
        takeover.cache.add(takeover.entry)
        takeover.entry.set_code(_taking_all_by_position(cache_entry.code))


class _TakenOver(GuardManagerWrapper):  # type: ignore[misc]
    cache_entry = _core.assignment_hook(_on_cache_entry)


def _lower(draft: Draft | None, output_graph: Any, code: types.CodeType) -> Takeover | str:
    """Return the cause if the entry has to stay on stock guards."""
    if problem := tensors.connect():
        return f"this build of PyTorch is unknown: {problem}"
    if draft is None or draft.problem is not None:
        return (draft and draft.problem) or "the guards were built in an unknown way"
    order = feeding.order_of(output_graph)
    inputs = order.places(draft) if order else None
    try:
        built = draft.tree.build(inputs or ())
    except OverflowError as error:
        return f"the guards are past the engine's limits: {error}"

    stock_root, scope = draft.builder.guard_manager.root, output_graph.local_scope
    is_tracing = getattr(torch.compiler, "_is_non_strict_tracing", bool)  # absent in 2.10
    if not is_tracing():  # stock has just passed the same frame
        for kind, position, index, _ in built.tree.failures(scope, False):
            where = built.relation_notes[index] if kind == "relation" else built.tree.path(position)[-1:]
            return f"a guard fails on the frame that it was made for ({kind}: {where!r:.200})"
    entry = _core.Entry(built.tree)
    entry.set_oracle(stock_root.check)
    if order and inputs is not None:
        order.attach(entry)
    owner = weakref.ref(draft.builder.check_fn_manager)
    takeover = Takeover(entry, built, weakref.ref(code), draft.kept_alive, stock_root, owner)
    takeover.journal_time = writers.follow(built.tree, scope)
    return takeover


def _recording(is_strict: Callable[[Any], bool] | None, original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def initialise(
        self: Any, f_code: types.CodeType, output_graph: Any, *arguments: Any, **keywords: Any
    ) -> None:
        if not _core.is_serving_miss() or output_graph.export or output_graph.skip_guards_check:
            original(self, f_code, output_graph, *arguments, **keywords)
            return
        with recording.record(is_strict or (lambda _: False)) as recorded:
            original(self, f_code, output_graph, *arguments, **keywords)
        outcome = self.guard_manager._tripguard = _lower(recorded.draft, output_graph, f_code)
        self.guard_manager._tripguard_strict = is_strict is not None

        def initialise_as_stock(other: Any) -> None:
            inspect.unwrap(original)(other, f_code, output_graph, *arguments, **keywords)

        if isinstance(outcome, Takeover):
            for observer in observers.observers:
                observer.guarded(outcome, output_graph, initialise_as_stock)

    return initialise


def _installing(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(original)
    def wrap_guarded_code(guarded_code: Any) -> Any:
        manager = guarded_code.guard_manager
        outcome = vars(manager).get("_tripguard")
        _core.new_epoch()
        tally.entries += outcome is not None
        if isinstance(outcome, Takeover):
            outcome.thin_root = manager.root = RootGuardManager()
            stack = (None,) if support.guards_take_a_stack() else ()
            outcome.thin_root.add_lambda_guard(outcome.entry.gate(), ["tripguard"], *stack)
            manager.__class__ = _TakenOver
        elif outcome is not None:
            cause = outcome.partition(" (")[0]
            tally.fallbacks[cause] += 1
            warn_once(f"Tripguard leaves some compiled code on PyTorch's own guards: {outcome}.", cause=cause)
        return original(guarded_code)

    return wrap_guarded_code


def _candidates(code: types.CodeType) -> list[observers.Candidate]:
    return [
        observers.Candidate(it.guard_manager, takeover_of(it.guard_manager), it.backend, it.code is not None)
        for it in frame_hooks._debug_get_cache_entry_list(code)
    ]


def _leave_to_stock_lookup(takeovers: list[Takeover]) -> None:
    for takeover in takeovers:
        takeover.needs_stock_lookup = True
    if takeovers:
        _core.new_epoch()


def on_strategy(code: types.CodeType, _strategy: object) -> None:
    """PyTorch has been told to treat this code specially, as `skip_code` does."""
    _leave_to_stock_lookup([it.takeover for it in _candidates(code) if it.takeover])


def _before_miss(callback: Any, frame: Any, *_: Any, **__: Any) -> Callable[[Any], None]:
    candidates = _candidates(frame.f_code)
    takeovers = [it.takeover for it in candidates if it.takeover]
    # `skip_guard_eval_unsafe` keeps the guards that have failed, which only the stock tree counts.
    for takeover in takeovers:
        takeover.stock_root.check(frame.f_locals)

    miss = misses.begin(innermost_backend(callback), frame, candidates)

    def after(outcome: Any) -> None:
        if miss is not None:
            manager = outcome.guarded_code and outcome.guarded_code.guard_manager
            misses.end(miss, manager, manager and takeover_of(manager))
        strategy, default = outcome.frame_exec_strategy, frame_hooks._FrameAction.DEFAULT
        # The recompile limit, say.
        if (strategy.cur_action, strategy.recursive_action) != (default, default):
            _leave_to_stock_lookup(takeovers)

    return after


def install(patches: Patches, is_strict: Callable[[Any], bool] | None) -> None:
    """`is_strict` tells the guards that strictness adds, and is None without strictness."""
    patches.wrap(CheckFunctionManager, "__init__", functools.partial(_recording, is_strict))
    patches.wrap(convert_frame, "wrap_guarded_code", _installing)
    misses.install(patches)
    patches.wrap(
        convert_frame.CatchErrorsWrapper, "__call__", functools.partial(_core.miss_hook, _before_miss)
    )
