"""Attaches to `torch.cuda.CUDAGraph`: records each capture, and checks before each replay."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

from torch._C._dynamo import eval_frame as frame_hooks

from tripguard import _core
from tripguard._collectors import lines, observers, writers
from tripguard._dynamo.hooks import captures
from tripguard._dynamo.hooks.patches import Function, Patches, first_line, target_of
from tripguard._dynamo.runtime.trampolines import never_compile
from tripguard._graphs import assumptions, launches, pools, probing
from tripguard._graphs.public import ATTRIBUTE, StaleGraphError
from tripguard._objects import owners
from tripguard._reports import wording
from tripguard._reports.records import Change, Line
from tripguard._warnings import warn_once

_MOST_LISTED = 8
_COMPILERS = ("torch._inductor.", "torch._dynamo.backends.")


@dataclasses.dataclass
class _Capture:
    recording: _core.Recording
    placed: set[pools.Range]
    line: Line | None
    graphed: object
    """What `make_graphed_callables` was given."""
    stop: Callable[[], object]


@dataclasses.dataclass
class _State:
    patches: Patches = dataclasses.field(default_factory=lambda: Patches("captured_graphs"))
    traces_changes: bool = False
    # Both go by a graph's `id`, since a subclass may define equality and have no hash.
    under_way: dict[int, _Capture] = dataclasses.field(default_factory=dict)
    graphs: weakref.WeakValueDictionary[int, Any] = dataclasses.field(
        default_factory=weakref.WeakValueDictionary
    )


_state = _State()


def _traces_changes() -> bool:
    return _state.traces_changes or writers.is_wanted()  # a profile or an audit may ask too


def _forget(graph: Any) -> None:
    vars(graph).pop(ATTRIBUTE, None)
    if capture := _state.under_way.get(id(graph)):
        capture.stop()


@never_compile
def _begin(graph: Any, pool: object) -> None:
    _forget(graph)
    graphed: object = None
    for frame, variables in _core.stack_variables():
        if str(frame.f_globals.get("__name__")).startswith(_COMPILERS):
            return  # Inductor checks its own graphs, and frees their memory on purpose
        if frame.f_code is target_of(captures.CALLABLES_GRAPHED).__code__:
            graphed = variables.get("func")
        if owners.of_file(frame.f_code.co_filename) in owners.USERS:
            break
    line, watching = lines.caller(), contextlib.ExitStack()
    placed = pools.placed_in(pool)
    watching.enter_context(launches.watching())
    recording = _core.Recording(False, pools.can_be_listed())
    watching.callback(recording.stop)
    watching.callback(_state.under_way.pop, id(graph))
    _state.graphs[id(graph)] = graph
    # A capture that is never ended stops with its graph.
    _state.under_way[id(graph)] = _Capture(
        recording, placed, line, graphed, weakref.finalize(graph, watching.close)
    )
    if not recording.sees_frames:
        warn_once(
            "Another tool evaluates Python's frames, so Tripguard cannot see which modules run in a CUDA "
            "graph. It guards only the graph's memory."
        )


@never_compile
def _finish(graph: Any, capture: _Capture) -> None:
    try:
        assumed = assumptions.of_capture(
            graph, capture.recording, capture.placed, capture.line, capture.graphed, _traces_changes()
        )
    except Exception as error:  # the capture itself is good
        warn_once(
            f"Tripguard failed to record a CUDA graph, which is left unguarded ({first_line(error)}). "
            "Please report it."
        )
    else:
        vars(graph)[ATTRIBUTE] = assumed


def _message(changes: dict[Change, str], line: Line | None) -> str:
    rows = ["This CUDA graph is stale, so it was not replayed. Since its capture:"]
    for change, key in list(changes.items())[:_MOST_LISTED]:
        also = f" ({key})" if key and not change.source.endswith(key) else ""
        rows.append(f"  {change.source}{also}: {change.before} -> {change.after}")
        if change.changed_at:
            rows.append(f"      changed at {wording.quoted(change.changed_at)}")
    if len(changes) > _MOST_LISTED:
        rows.append(
            f"  and {wording.counted(len(changes) - _MOST_LISTED, 'more change')}, in the error's `changes`"
        )
    if line:
        rows.append(f"It was captured at {wording.quoted(line)}")
    return "\n".join(map(wording.printable, [*rows, *dict.fromkeys(it.advice for it in changes)]))


@never_compile
def _judge(assumed: assumptions.Assumptions) -> None:
    changes = assumed.changes()
    if auditors := [it for it in observers.observers if it.feature == "audit"]:
        for auditor in auditors:
            auditor.replayed(assumed.captured_at, list(changes))
    elif changes:
        raise StaleGraphError(_message(changes, assumed.captured_at), changes, assumed.captured_at)


def _beginning(original: Function) -> Function:
    def capture_begin(graph: Any, /, *arguments: Any, **keywords: Any) -> None:
        original(graph, *arguments, **keywords)
        _begin(graph, arguments[0] if arguments else keywords.get("pool"))

    return capture_begin


def _ending(original: Function) -> Function:
    def capture_end(graph: Any, /) -> None:
        if capture := _state.under_way.get(id(graph)):
            capture.stop()
        original(graph)
        if capture:
            _finish(graph, capture)

    return capture_end


def _resetting(original: Function) -> Function:
    def reset(graph: Any, /) -> None:
        _forget(graph)
        original(graph)

    return reset


def _replaying(original: Function) -> Function:
    watchers, no_locals = observers.observers, assumptions.NO_LOCALS

    def replay(graph: Any, /) -> None:
        assumed = graph.__dict__.get(ATTRIBUTE)
        if assumed is not None and (
            watchers or not assumed.storages.holds() or not assumed.modules.entry.check(no_locals)
        ):
            _judge(assumed)
        original(graph)

    return replay


def attach(*, traces_changes: bool) -> str | None:
    """Returns the reason if graphs cannot be guarded."""
    if reason := probing.obstacle():
        return reason
    _core.connect_evaluator(frame_hooks.set_eval_frame, frame_hooks.get_eval_frame_callback)
    _state.traces_changes = traces_changes
    _state.patches.wrap(captures.CAPTURE_BEGUN, _beginning)
    for row in (captures.CAPTURE_ENDED, captures.CAPTURE_HALF_ENDED):
        if target_of(row):
            _state.patches.wrap(row, _ending)
    _state.patches.wrap(captures.GRAPH_RESET, _resetting)
    _state.patches.wrap(captures.GRAPH_REPLAYED, _replaying)
    return None


def detach(*, for_good: bool) -> None:
    """Unless it is `for_good`, graphs stay guarded once `attach` has been called again."""
    _state.patches.undo()
    if for_good:
        for graph in list(_state.graphs.values()):
            _forget(graph)
