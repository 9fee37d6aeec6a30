"""Lets threads that miss together share one run of a builder.

Whether a build will serve another call is known only when it ends. So a thread waits for each build whose
guards, as far as they have been added, hold for its own call, and then looks in the cache again.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from tripguard import _core
from tripguard._engine.builder import Place, TreeBuilder
from tripguard._library.changes import Note
from tripguard._library.checks import Scope

_FIRST_LOOK_SECONDS = 0.002
_LONGEST_LOOK_SECONDS = 0.25
# A builder may be blocked on the thread that waits for it, in a way that we cannot detect. So each wait has a
# timeout, which is shorter while the builder's thread is itself blocked.
PATIENCE_SECONDS = 120.0
IDLE_PATIENCE_SECONDS = 4.0

_waiting_for: dict[int, int] = {}
"""Maps each waiting thread to the thread of the build that it waits for, to detect deadlocks."""


class _Build:
    def __init__(self, root: Place[Note]) -> None:
        self.root = root
        self.thread = threading.get_ident()
        self.ended = threading.Event()

    def may_serve(self, scope: Scope) -> bool:
        """Whether the guards so far hold. They are copied, since the builder may be adding more."""
        copy: TreeBuilder[Note] = TreeBuilder()
        pending = [(self.root, copy.root)]
        for place, twin in pending:
            twin.guards = place.guards.copy()
            pending += [(child, twin.follow(step)) for step, child in place.children.copy().items()]
        try:
            return _core.Entry(copy.build().tree).check(scope)
        except OverflowError:  # the builder's own thread will raise this too
            return False

    def waits_for(self, thread: int) -> bool:
        """Whether this build is that thread's, or cannot end before one of that thread's does."""
        chain = [self.thread]
        while (following := _waiting_for.get(chain[-1])) is not None and following not in chain:
            chain.append(following)
        return thread in chain

    def wait(self, scope: Scope) -> None:
        thread, pause = threading.get_ident(), _FIRST_LOOK_SECONDS
        began = last_busy = time.monotonic()
        _waiting_for[thread] = self.thread
        try:
            while not self.waits_for(thread) and not self.ended.wait(pause) and self.may_serve(scope):
                frame, now = sys._current_frames().get(self.thread), time.monotonic()
                if frame is None:  # this process was forked, and has no such thread
                    return
                if frame.f_globals is not vars(threading) or self.thread in _waiting_for:
                    last_busy = now
                if now - last_busy > IDLE_PATIENCE_SECONDS or now - began > PATIENCE_SECONDS:
                    return
                pause = min(2 * pause, _LONGEST_LOOK_SECONDS)
        finally:
            _waiting_for.pop(thread, None)


class Builds:
    """The running builds of one function, oldest first. It has no lock, so it is safe across a fork."""

    def __init__(self) -> None:
        self._running: list[_Build] = []

    @contextlib.contextmanager
    def turn(self, root: Place[Note], scope: Scope) -> Iterator[None]:
        """Wait for the builds that may serve this scope. The `with` body then adds guards at `root`."""
        own, passed = _Build(root), set[_Build]()
        try:
            while True:
                self._running.append(own)
                running = self._running.copy()
                earlier = next((it for it in running[: running.index(own)] if it not in passed), None)
                if earlier is None:
                    break
                self._end(own)
                own = _Build(root)
                earlier.wait(scope)
                passed.add(earlier)
            yield
        finally:
            self._end(own)

    def _end(self, build: _Build) -> None:
        with contextlib.suppress(ValueError):  # an interrupt came while it waited
            self._running.remove(build)
        build.ended.set()
