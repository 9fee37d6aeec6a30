"""Passes each miss to the history, `no_recompiles()` and the observers."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo import eval_frame

from tripguard import _core
from tripguard._collectors import breaks, lines, recompiles, saved_entries, sizes, warmth, writers
from tripguard._collectors.breaks import SharedLimit, Skip
from tripguard._collectors.observers import Miss, notify, observers, tell_served
from tripguard._collectors.phases import Clock
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.runtime import eager_frames, entries
from tripguard._dynamo.runtime.eager_frames import EagerFrame, Mark
from tripguard._dynamo.runtime.entries import ManagedEntry
from tripguard._dynamo.variants import budget
from tripguard._dynamo.variants.budget import Attempt
from tripguard._reports import callbacks, history
from tripguard._reports.records import Change
from tripguard._reports.wording import short_path
from tripguard._stats import tally
from tripguard._warnings import warn_once

_PAST_BUDGET = Skip("limit", "changes that only strict guards see have used up its recompiles", None)
_NEW_FRAME = Change("this code", "not reached while warming up", "reached", "new_frame")


def _ban_eager_calls() -> None:
    for mark in eager_frames.marks():
        if mark.note.cause == "limit":
            mark.listen(_heard, 1)


def _refuse_if_banned(frame: Any, skip: Skip, backend: object) -> None:
    if skip.cause == "limit" and history.bans_eager_calls():
        miss = Miss.of(frame, backend)
        change = Change("the call", "compiled", f"eager, as {skip.of(miss.function.name).reason}", "limit")
        history.refuse_if_banned(recompiles.refusal(miss, change), only_eager_bans=True)


def pass_over(frame: Any, backend: object) -> Any:
    """The answer to a miss that is to run eagerly. Raises RecompileError where eager calls are banned."""
    _refuse_if_banned(frame, _PAST_BUDGET, backend)
    _core.note_eager_run(frame.f_code)
    return warmth.keeping(budget.eager_call(), _run_eagerly(frame, _PAST_BUDGET, backend))


def _heard(mark: Mark, frame: EagerFrame) -> object:
    _refuse_if_banned(frame, mark.note, mark.backend)
    _listen_as_needed(mark, frame)
    return _run_eagerly(frame, mark.note, mark.backend)


def _listen_as_needed(mark: Mark, frame: Any) -> None:
    """Choose which eager calls reach Python, at about 10 µs each. The engine only counts the others."""
    is_banned = mark.note.cause == "limit" and history.bans_eager_calls()
    periods = [1] if is_banned else [it.eager_period(frame) for it in observers]
    mark.listen(_heard, min(filter(None, periods), default=0))


def _run_eagerly(frame: Any, skip: Skip, backend: object = None) -> list[object]:
    """Count an eager call. The result holds the observers' timers, and must live until the call returns."""
    tally.eager_calls += 1
    kept: list[object] = []
    notify(lambda observer: kept.append(observer.running_eagerly(frame, skip, backend)))
    return kept


def begin(
    frame: Any, frame_state: dict[str, Any], backend: object, is_passed_over: bool
) -> tuple[Callable[..., Any], Clock]:
    """Dynamo is about to compile. Raises RecompileError where recompiles are banned.

    The function gives the miss's answer. It takes Dynamo's outcome (None after an error), whether the new
    entry just runs the original code, whether it shares its graph, and the sources that it has generalised.
    """
    miss = Miss.of(frame, backend)
    if not is_passed_over:
        miss.recompile = recompiles.explain(miss)
        notify(lambda observer: observer.missed(miss))
        if miss.recompile is not None:
            history.refuse_if_banned(miss.recompile)
        elif history.bans_eager_calls() and warmth.is_late(frame):
            history.refuse_if_banned(recompiles.refusal(miss, _NEW_FRAME), only_eager_bans=True)
    return functools.partial(_end, frame, frame_state, miss, clock := Clock()), clock


def given_up(
    frame: Any, frame_state: dict[str, Any], backend: object, outcome: Any, failure: str | None
) -> Any:
    """The answer to a miss whose outcome is known without a trace. `failure` names its graph break."""
    miss, clock = Miss.of(frame, backend), Clock()
    if failure:
        clock.breaks[breaks.Break(failure, "", miss.function.defined_at, None)] = 0.0
    return _end(frame, frame_state, miss, clock, outcome, runs_eagerly=False)


def _shared_limit(miss: Miss) -> SharedLimit | None:
    """Dynamo's recompile limit is per code object, so all that one wrapper wraps share one limit."""
    if not miss.function.wrapped:
        return None
    here = (it for it in entries.live_entries(miss.code) if entries.region_of(it) == entries.current_region())
    owners = (vars(it.guard_manager).get("_tripguard_function") for it in here)
    users = collections.Counter(it.name for it in owners if it)
    code = miss.code
    wrapper = f"{code.co_name} ({short_path(code.co_filename)}:{code.co_firstlineno})"
    return SharedLimit(wrapper, tuple(users.most_common()))


def _why_eager(miss: Miss, clock: Clock, outcome: Any, runs_eagerly: bool) -> Skip | None:
    if outcome is None or (outcome.guarded_code and not runs_eagerly):
        return None
    if eager_frames.is_past_limit(outcome):
        return Skip("limit", "it has reached the recompile limit", lines.own(), _shared_limit(miss))
    reason = breaks.failure(clock)
    if reason or runs_eagerly:
        at = next(iter(clock.breaks)).at if clock.breaks else None
        return Skip("failed", reason or "it no longer compiles, after a change that a strict guard saw", at)
    # Most such frames are helpers with no tensor work, and counting their calls would only slow them.
    miss.is_counted = warmth.was_given_to_compile(miss.code) and not breaks.is_generator(miss.code)
    return Skip("skipped", breaks.why_skipped(miss.code, outcome), None)


def _end(
    frame: Any,
    frame_state: dict[str, Any],
    miss: Miss,
    clock: Clock,
    outcome: Any,
    runs_eagerly: bool,
    is_shared: bool = False,
    generalised: Sequence[str] = (),
) -> Any:
    clock.stop()
    manager = outcome and outcome.guarded_code and outcome.guarded_code.guard_manager
    managed = manager and entries.managed_entry(manager)
    miss.skip = skip = _why_eager(miss, clock, outcome, runs_eagerly)
    tally.compile_seconds += clock.seconds if clock.compile_id else 0.0
    if managed and runs_eagerly:
        _count_its_calls_as_eager(managed)
    if miss.recompile is not None:
        result = "failed" if outcome is None else "eager" if skip else "compiled"
        miss.recompile = dataclasses.replace(miss.recompile, outcome=result, seconds=clock.seconds)
        if result == "compiled" and (is_shared or generalised):
            miss.recompile = recompiles.remedied(miss.recompile, miss.function, is_shared, generalised)
        tally.recompiles += result == "compiled"
        history.add(miss.recompile)
    tell_served(miss, manager, managed, clock)
    if miss.recompile is not None:
        callbacks.announce(miss.recompile)
    if outcome is None or not miss.is_counted:
        return outcome
    has_no_code = skip is not None and not manager
    if has_no_code and (mark := eager_frames.take(miss.code, frame_state, outcome, miss.backend, skip)):
        notify(lambda observer: observer.counting(frame, mark.count))
        _listen_as_needed(mark, frame)
        _core.leave_out_eager_call(miss.code)
    return warmth.as_first_call(warmth.keeping(outcome, _run_eagerly(frame, skip)) if skip else outcome)


def _count_its_calls_as_eager(variant: ManagedEntry) -> None:
    """For a variant that runs the uncompiled code: a meter counts its hits as eager calls."""
    meter = _core.Meter(variant.entry)
    tally.eager_counts.add(meter)
    variant.on_drop.append(functools.partial(tally.end_count, meter))


def guarded(managed: ManagedEntry, output_graph: Any, as_stock: Callable[[Any], None]) -> None:
    managed.journal_time = writers.follow(managed.built.tree, output_graph.local_scope)
    with contextlib.suppress(Exception):  # a failing explanation must not break the call
        vars(managed.manager())["_tripguard_fixed_sizes"] = sizes.fixed_by_the_code(output_graph.shape_env)
    notify(lambda observer: observer.guarded(managed, output_graph, as_stock))


def advice(labels: set[str | None], function: str) -> str:
    """The calls of `relax` that waive all these guards."""
    if None in labels or not labels:
        return f"tripguard.relax() on {function}"
    kinds = collections.defaultdict(list)
    for label in sorted(filter(None, labels)):
        kinds[label.partition("(")[0]].append(label)
    # Hooks are waived by kind, since they may later be added to modules of other classes.
    names = [alike[0] if len(alike) == 1 and "HOOKS" not in kind else kind for kind, alike in kinds.items()]
    return "; ".join(f"tripguard.relax(guard={name!r})" for name in names)


def warn(attempt: Attempt) -> None:
    """Give the attempt's warning, if it has one."""
    frame, miss, why = attempt.frame, attempt.cause, attempt.warning
    attempt.warning = None
    if not (why and miss and attempt.group):
        return
    function = Miss.of(frame).function
    subject = f"what {', '.join(filter(None, miss.labels)) or 'a strict guard'} watches"
    with contextlib.suppress(Exception):  # a failing explanation must not break the call
        changes = recompiles.changes_of(miss.original, miss.failures, function, frame.f_locals)
        subject = next((it.source for it in changes if it.before != "True"), subject)
    warn_once(
        f"Tripguard runs {function.name} eagerly while {subject} differs from what was first compiled, "
        f"because {why}. Stock PyTorch would ignore the change, and run the old code. If that is what you "
        f"want, call {advice(attempt.group.labels, function.name)} before compiling.",
        cause=f"eager variant of {function.name} at {function.defined_at}",
    )


def _forgetting(original: Callable[[], None]) -> Callable[[], None]:
    def reset_code_caches() -> None:
        original()
        history.clear()
        notify(lambda observer: observer.reset())

    eval_frame.skip_code(reset_code_caches.__code__)
    return reset_code_caches


def install(patches: Patches) -> None:
    history.clear()  # there may have been a reset while Tripguard was disabled
    history.clear_cache_notes()
    patches.wrap(manifest.CACHES_RESET, _forgetting)
    saved_entries.install(patches)
    history.on_eager_ban.append(_ban_eager_calls)
    patches.on_undo(history.on_eager_ban.clear)
