"""Follows each miss through Dynamo: the miss itself, the building of guards, and the new entry."""

import contextlib
import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo import config, convert_frame
from torch.utils import _python_dispatch

from tripguard import _core
from tripguard._collectors import misses, saved_entries, warmth
from tripguard._dynamo import saving
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.attachment import Attachment
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.lowering import recording
from tripguard._dynamo.lowering.draft import Draft
from tripguard._dynamo.recompiles import history
from tripguard._dynamo.runtime import entries, feeding
from tripguard._dynamo.runtime.entries import ManagedEntry, managed_entry
from tripguard._dynamo.variants import budget
from tripguard._stats import tally
from tripguard._warnings import warn_once


def _lower(draft: Draft | None, output_graph: Any) -> ManagedEntry | str:
    """Build the engine's entry from the draft, or return why the entry has to stay on stock guards."""
    if draft is None or draft.problem is not None:
        return (draft and draft.problem) or "the guards were built in an unknown way"
    order = feeding.order_of(output_graph)
    inputs = order.places(draft) if order else None
    try:
        built = draft.tree.build(inputs or ())
    except OverflowError as error:
        return f"the guards are past the engine's limits: {error}"

    manager, scope = draft.builder.guard_manager, output_graph.local_scope
    is_tracing = getattr(torch.compiler, "_is_non_strict_tracing", bool)  # absent in 2.10
    if not is_tracing():  # stock has just passed the same frame
        for kind, position, index, _ in built.failures(scope, exhaustive=False):
            where = built.relation_notes[index] if kind == "relation" else built.tree.path(position)[-1:]
            return f"a guard fails on the frame that it was made for ({kind}: {where!r:.200})"
    entry = _core.frame_entry(built.tree)
    entry.set_oracle(manager.root.check)
    if order and inputs is not None:
        order.attach(entry, draft, inputs)
    owner = weakref.ref(draft.builder.check_fn_manager)
    managed = ManagedEntry(entry, built, draft.kept_alive, manager.root, weakref.ref(manager), owner)
    reason = getattr(output_graph, "compile_subgraph_reason", None)  # a trace that failed has none
    managed.ends_the_call = reason is not None and not reason.graph_break
    return managed


# PyTorch's tests for a dispatch mode under which it compiles nothing. Its config chooses one of them.
_is_in_a_mode = _python_dispatch.is_in_any_mode_without_ignore_compile_internals
_is_on_the_stack = getattr(convert_frame, "any_torch_dispatch_mode_on_stack", _is_in_a_mode)


def _is_passed_over() -> bool:
    """Whether Dynamo will run this one call eagerly, whatever its guards say."""
    asks_the_stack = getattr(config, "inline_torch_dispatch_torch_compile", False)
    return bool(config.disable or (_is_on_the_stack if asks_the_stack else _is_in_a_mode)())


def _is_surely_passed_over() -> bool:
    """A quick part of `_is_passed_over`, run for each frame under a mode. It skips the slow config reads."""
    return bool(_is_in_a_mode() and _is_on_the_stack())


def _marks_the_code(outcome: Any) -> bool:
    """Whether Dynamo will treat this code specially from now on, as it does at the recompile limit."""
    strategy, default = outcome.frame_exec_strategy, frame_hooks._FrameAction.DEFAULT
    return bool(outcome.apply_to_code) and not strategy.cur_action == strategy.recursive_action == default


@dataclasses.dataclass
class _Follower:
    attachment: Attachment
    is_strict: Callable[[Any], bool] | None
    """Says whether a Dynamo guard is one that strictness adds. None if strictness is off."""

    def before_miss(self, callback: Any, frame: Any, _cache_entry: Any, frame_state: dict[str, Any]) -> Any:
        """Answer a miss at once, or return a function to call with Dynamo's outcome. See `MissHook`."""
        code, backend, attempt = frame.f_code, entries.innermost_backend(callback), None
        if _core.is_replaying_eager_run(code):
            return misses.pass_over(frame, backend)
        # Run the stock trees, since only they count failed guards, which `skip_guard_eval_unsafe` keeps.
        for known in [managed_entry(it.guard_manager) for it in entries.live_entries(code)]:
            if known and known.thin_root:
                entries.passes_stock_tree(known.stock_root, frame.f_locals)

        if self.attachment.is_on("variants"):
            attempt = budget.classify(frame, frame_state, backend)
            runs_eagerly = budget.must_run_eagerly(attempt)
            misses.warn(attempt)
            if runs_eagerly:
                return misses.pass_over(frame, backend)
        variant = attempt if attempt and attempt.group else None
        miss = None if saved_entries.is_auditing() else self.begin_miss(frame, frame_state, backend)
        visit = saving.visit and saving.visit(frame, frame_state, callback, backend)
        with history.serving(miss):
            loaded = visit and visit.load(variant)
        if loaded:
            if miss:
                miss.end(loaded, is_variant=bool(variant))
            if hasattr(loaded, "failure"):  # an earlier process has seen Dynamo give up on this frame
                entries.leave_to_stock_lookup(code)
                return misses.given_up(frame, frame_state, backend, loaded.outcome(code), loaded.failure)
            return warmth.as_first_call(loaded)
        report, clock = misses.begin(frame, frame_state, backend, _is_passed_over())

        def after(outcome: Any, error: BaseException | None) -> Any:
            try:
                return finish(outcome, error)
            finally:
                clock.stop()  # in case `finish` has raised, as under `verify`
                history.current.set(outer)

        def finish(outcome: Any, error: BaseException | None) -> Any:
            if attempt:
                outcome = budget.end(attempt, outcome, error)
            generalised = miss.end(outcome, is_variant=bool(variant)) if miss else []
            if visit:
                visit.end_compile(outcome)
            manager = outcome and outcome.guarded_code and outcome.guarded_code.guard_manager
            if managed := manager and managed_entry(manager):
                managed.backend = backend
            if outcome and _marks_the_code(outcome):
                entries.leave_to_stock_lookup(code)
            is_eager, is_shared = bool(attempt and attempt.runs_eagerly), bool(miss and miss.is_shared)
            answer = report(outcome, is_eager, is_shared, generalised)
            if attempt:
                misses.warn(attempt)
            if visit:
                visit.raise_if_frozen()
            return answer

        outer = history.current.get()
        history.current.set(miss)
        if attempt:
            budget.begin(attempt)
        if visit:
            visit.begin_compile()
        return after

    def begin_miss(self, frame: Any, frame_state: dict[str, Any], backend: object) -> history.Miss | None:
        is_on = self.is_strict and self.attachment.is_on("recompiles")
        return history.begin(frame, frame_state, backend) if is_on else None

    def building_guards(
        self, original: Any, owner: Any, f_code: Any, output_graph: Any, *arguments: Any, **keywords: Any
    ) -> None:
        def build(how: Callable[..., None], manager: Any) -> None:
            how(manager, f_code, output_graph, *arguments, **keywords)

        if not _core.is_serving_miss() or output_graph.export or output_graph.skip_guards_check:
            build(original, owner)
            return
        with contextlib.ExitStack() as stack:
            recorded = None
            if self.attachment.is_on("recording"):
                recorded = stack.enter_context(recording.record(self.is_strict or (lambda _: False)))
            build(original, owner)
        try:
            outcome = _lower(recorded.draft if recorded else None, output_graph)
        except Exception as error:
            outcome = f"Tripguard failed to read its guards ({type(error).__name__}: {error})"
        owner.guard_manager._tripguard = outcome
        owner.guard_manager._tripguard_strict = self.is_strict is not None
        if isinstance(outcome, ManagedEntry):
            if variant := budget.current_variant():
                outcome.is_original, outcome.invalidate = False, owner.invalidate
                outcome.conditions = variant.conditions
                outcome.ends_the_call &= not variant.runs_eagerly
            misses.guarded(outcome, output_graph, functools.partial(build, inspect.unwrap(original)))

    def entry_returned(self, guarded_code: Any) -> None:
        manager = guarded_code.guard_manager
        _core.new_epoch()
        if (outcome := vars(manager).get("_tripguard")) is None:
            return
        tally.entries += not (isinstance(outcome, ManagedEntry) and outcome.is_loaded)
        if isinstance(outcome, ManagedEntry):
            entries.watch(outcome, guarded_code.code)
        if not self.attachment.is_on("engine"):  # `enable()` has warned of it
            tally.fallbacks["the engine is off"] += 1
        elif isinstance(outcome, ManagedEntry):
            entries.put_engine_in_charge(outcome, manager)
        else:
            cause = outcome.partition(" (")[0]
            tally.fallbacks[cause] += 1
            warn_once(f"Tripguard leaves some compiled code on PyTorch's own guards: {outcome}.", cause=cause)


def install(patches: Patches, attachment: Attachment, is_strict: Callable[[Any], bool] | None) -> None:
    follower = _Follower(attachment, is_strict)
    patches.around(manifest.GUARDS_BUILT, follower.building_guards)
    patches.before(manifest.ENTRY_RETURNED, follower.entry_returned)
    patches.wrap(
        manifest.MISS, functools.partial(_core.miss_hook, _is_surely_passed_over, follower.before_miss)
    )
