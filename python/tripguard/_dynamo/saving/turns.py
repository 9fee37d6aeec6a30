"""Lets one process compile while the others that have the same miss wait, and then load its entry.

The turn is a POSIX lock on a file, which ends with its process. It is held only for a compile, and never
while compiled code runs, so the ranks' collectives between compiles cannot wait for it. A compile may itself
start a collective, for which it needs the waiters, so then its turn ends at once. It also shows its progress
by touching the file, and waiters leave if that stops. Leaving is always safe: it costs a second compile.
"""

import contextlib
import errno
import fcntl
import os
import sys
import threading
import time
import types
from collections.abc import Callable
from pathlib import Path
from typing import Literal

_POLL = 0.05
_STALLED_AFTER = 20.0
_RUNS_A_COMPILER = ("torch._inductor.", "triton.")
_open: set[Path] = set()
"""Closing any descriptor of a file ends this process's lock on it, so only one thread may have it open."""
_changing = threading.Lock()


def _after_a_fork() -> None:
    global _changing
    _changing = threading.Lock()
    _open.clear()


os.register_at_fork(after_in_child=_after_a_fork)


class Turn:
    def __init__(self, path: Path) -> None:
        self._path, self._descriptor, self._is_mine = path, -1, False
        self._ended = threading.Event()
        self._thread = threading.get_ident()
        self._is_of_use: Callable[[], bool] | None = None

    def take(self, deadline: float, on_waiting: Callable[[], object]) -> Literal["mine", "done", "alone"]:
        """`done` means that another process has had the turn, and `alone` that waiting is of no use."""
        with _changing:
            if self._path in _open:
                return "alone"
            _open.add(self._path)
        try:
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            with contextlib.suppress(OSError):  # it is another user's
                os.fchmod(self._descriptor, 0o600 | self._path.parent.stat().st_mode & 0o066)
            if not self._lock(deadline, on_waiting):
                return "alone"
            # A process that ends its turn removes the file. One that has died leaves it to the next.
            with contextlib.suppress(FileNotFoundError):
                self._is_mine = os.path.samestat(self._path.stat(), os.fstat(self._descriptor))
            if self._is_mine:
                threading.Thread(target=self._beat, name="tripguard-turn", daemon=True).start()
            return "mine" if self._is_mine else "done"
        except OSError:  # the folder is read-only, or has no locks
            return "alone"
        except RuntimeError:  # no thread can be started
            self.end()
            return "alone"
        finally:
            if not self._is_mine:
                self.end()

    def _lock(self, deadline: float, on_waiting: Callable[[], object]) -> bool:
        beat, heard = None, 0.0
        while True:
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    raise
            if beat is None:
                on_waiting()
                os.pwrite(self._descriptor, b"awaited", 0)
            # Machines' clocks differ, so only a change of the time counts.
            if (now := os.fstat(self._descriptor).st_mtime_ns) != beat:
                beat, heard = now, time.monotonic()
            if time.monotonic() > min(deadline, heard + _STALLED_AFTER):
                return False
            time.sleep(_POLL)

    def is_awaited(self) -> bool:
        with _changing, contextlib.suppress(OSError):
            return self._is_mine and os.fstat(self._descriptor).st_size > 0
        return False

    def keep(self, is_of_use: Callable[[], bool]) -> None:
        """The compile begins. The turn ends early unless `is_of_use()`, which another thread asks."""
        self._is_of_use = is_of_use

    def _beat(self) -> None:
        before, last_start = None, time.monotonic() + _STALLED_AFTER
        try:
            while not self._ended.wait(5 * _POLL):
                # An error may have come between taking the turn and the compile.
                if not (self._is_of_use() if self._is_of_use else time.monotonic() < last_start):
                    break
                if (now := _position(self._thread)) is None or now != before:
                    with _changing, contextlib.suppress(OSError):
                        os.utime(self._descriptor)
                before = now
        finally:
            self.end()

    def end(self) -> None:
        with _changing, contextlib.suppress(OSError):
            if self._ended.is_set():
                return
            self._ended.set()
            _open.discard(self._path)
            descriptor, self._descriptor = self._descriptor, -1
            try:
                if self._is_mine:
                    self._path.unlink()
            finally:
                self._is_mine = False
                os.close(descriptor)


def _position(thread: int) -> list[tuple[types.CodeType, int]] | None:
    """Where a thread is in its code. None if Inductor is waiting for another program, as for the compiler."""
    frame, found, modules = sys._current_frames().get(thread), [], []
    while frame:
        found.append((frame.f_code, frame.f_lasti))
        modules.append(str(frame.f_globals.get("__name__")))
        frame = frame.f_back
    caller = next((it for it in modules if it.partition(".")[0] not in sys.stdlib_module_names), "")
    return None if caller.startswith(_RUNS_A_COMPILER) else found
