"""Splits the time of each compile into phases, by the events that Dynamo logs for its own traces.

Events nest. Each moment counts for the innermost one that has a phase, so the phases add up to the whole.
"""

import dataclasses
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from torch._dynamo.utils import counters
from torch._guards import CompileContext

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._reports.wording import PHASES
from tripguard._stats import tally

_BACKWARD = "entire_backward_compile"
_PHASE_OF_EVENT = {
    "entire_frame_compile": "tracing",
    "build_guards": "guards",
    "create_aot_dispatcher_function": "aot_autograd",
    "backend_compile": "codegen",
    "compile_fx.<locals>.fw_compiler_base": "codegen",
    "compile_fx.<locals>.bw_compiler": "codegen",
    "inductor_compile": "codegen",
    "AOTAutogradCache.inductor_load": "loading",
    _BACKWARD: "codegen",
}


def _cache_use() -> tuple[int, int]:
    """The hits in Inductor's and AOTAutograd's caches so far, and the graphs that Inductor had to compile."""
    inductor, autograd = counters.get("inductor", {}), counters.get("aot_autograd", {})
    hits = inductor.get("fxgraph_cache_hit", 0) + autograd.get("autograd_cache_hit", 0)
    return hits, inductor.get("fxgraph_cache_miss", 0) + inductor.get("fxgraph_cache_bypass", 0)


@dataclasses.dataclass
class _Span:
    clock: "Clock"
    event: str
    phase: str
    seconds: float = 0.0
    """Self time: it excludes the nested spans."""
    cache_use: tuple[int, int] = dataclasses.field(default_factory=_cache_use)


class _Open(threading.local):
    def __init__(self) -> None:
        self.spans: list[_Span] = []
        self._last_tick = 0.0

    def tick(self) -> None:
        now = time.perf_counter()
        if self.spans:
            self.spans[-1].seconds += now - self._last_tick
        self._last_tick = now

    def begin(self, span: _Span) -> None:
        self.tick()
        self.spans.append(span)

    def end(self) -> None:
        self.tick()
        span = self.spans.pop()
        (hits, misses), (hits_before, misses_before) = _cache_use(), span.cache_use
        was_cached = span.phase == "codegen" and hits > hits_before and misses == misses_before
        span.clock.phases["loading" if was_cached else span.phase] += span.seconds


_open = _Open()

# A backward graph is compiled in the context of its forward graph.
_forward_clocks: "weakref.WeakKeyDictionary[Any, Clock]" = weakref.WeakKeyDictionary()


class Clock:
    """Times one miss, or the compile of one backward graph, from now until `stop`."""

    def __init__(self, event: str = "", phase: str = "tracing") -> None:
        self.began = time.perf_counter()
        self.phases = dict.fromkeys(PHASES, 0.0)
        self.compile_id: object = None
        """Dynamo's id of the compile. None if it never began to trace."""
        self.breaks: dict[Any, float] = {}
        """Each graph break, with the seconds of tracing that came before it."""
        self.cache_notes: list[str] = []
        """Why no saved entry fitted, and why the new one was not saved."""
        self.on_backward: list[Callable[[Clock], object]] = []
        """Callbacks for a backward graph that is compiled later."""
        self.waited = 0.0
        """Seconds spent waiting for another thread's compile. They are in no phase."""
        self._first_span = _Span(self, event, phase)
        self._work_before = None if event else time.thread_time()
        _open.begin(self._first_span)

    def end_wait(self) -> None:
        """Dynamo waits for its lock before it logs any event, so up to here only CPU time is counted."""
        if self._work_before is None:
            return
        _open.tick()
        worked, self._work_before = time.thread_time() - self._work_before, None
        self.waited = max(self._first_span.seconds - worked, 0.0)
        self._first_span.seconds -= self.waited
        self.began += self.waited

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())

    def traced_so_far(self) -> float:
        _open.tick()
        unfinished = (it.seconds for it in _open.spans if it.clock is self and it.phase == "tracing")
        return self.phases["tracing"] + sum(unfinished)

    def stop(self) -> None:
        self.end_wait()
        while any(it.clock is self for it in _open.spans):
            _open.end()


def current() -> Clock | None:
    return _open.spans[-1].clock if _open.spans else None


def _event_began(_logger: object, event_name: str, *_more: object, **_named: object) -> None:
    if event_name not in _PHASE_OF_EVENT:
        return
    clock, context = current(), CompileContext.try_get()
    if clock is not None:
        clock.end_wait()
        _open.begin(_Span(clock, event_name, _PHASE_OF_EVENT[event_name]))
        if context is not None:
            clock.compile_id = clock.compile_id or context.compile_id
            _forward_clocks.setdefault(context, clock)
    elif event_name == _BACKWARD:
        clock = Clock(event_name, _PHASE_OF_EVENT[event_name])
        if forward := context and _forward_clocks.get(context):
            clock.on_backward = forward.on_backward


def _event_ended(_logger: object, event_name: str, *_more: object, **_named: object) -> None:
    if not _open.spans or _open.spans[-1].event != event_name:
        return
    clock = _open.spans[-1].clock
    _open.end()
    if not _open.spans:
        tally.compile_seconds += clock.seconds
        for listener in clock.on_backward:
            listener(clock)


def install(patches: Patches) -> None:
    patches.before(manifest.EVENT_BEGAN, _event_began)
    patches.before(manifest.EVENT_ENDED, _event_ended)
