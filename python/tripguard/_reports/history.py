"""The history behind `explain()`, and the bans of `no_recompiles()`."""

import collections
import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator

from tripguard._reports import callbacks
from tripguard._reports.explanations import Explanation, RecompileError
from tripguard._reports.records import Recompile

LENGTH = 64

_recent: collections.deque[tuple[int, Recompile]] = collections.deque(maxlen=LENGTH)
_cache_notes: collections.deque[str] = collections.deque(maxlen=LENGTH)
_lock = threading.RLock()


@dataclasses.dataclass(eq=False)
class _Ban:
    allows_eager: bool
    thread: int = dataclasses.field(default_factory=threading.get_ident)
    broken_elsewhere: Recompile | None = None


_bans: list[_Ban] = []
on_eager_ban: list[Callable[[], None]] = []
"""Each is called as a ban on eager calls begins."""


def add(recompile: Recompile) -> None:
    with _lock:
        _recent.append((_recent[-1][0] + 1 if _recent else 0, recompile))


def add_cache_note(text: str) -> None:
    with _lock:
        if text not in _cache_notes:
            _cache_notes.append(text)


def clear_cache_notes() -> None:
    with _lock:
        _cache_notes.clear()


def clear() -> None:
    """The notes of the cache on disk stay: they are about the next process, which a reset does not change."""
    with _lock:
        _recent.clear()


def bans_eager_calls() -> bool:
    return bool(_bans) and not all(ban.allows_eager for ban in list(_bans))


def refuse_if_banned(recompile: Recompile, *, only_eager_bans: bool = False) -> None:
    if bans := [ban for ban in list(_bans) if not (only_eager_bans and ban.allows_eager)]:
        refused = dataclasses.replace(recompile, outcome="refused")
        add(refused)
        for ban in bans:
            if ban.thread != threading.get_ident():
                ban.broken_elsewhere = ban.broken_elsewhere or refused
        callbacks.announce(refused)
        raise RecompileError(refused)


@contextlib.contextmanager
def banning(*, allows_eager: bool = True) -> Iterator[None]:
    ban = _Ban(allows_eager)
    _bans.append(ban)
    try:
        for begin in [] if allows_eager else on_eager_ban:
            begin()
        yield
    finally:
        _bans.remove(ban)
    # Another thread broke the ban. Its error may have gone unnoticed there, so raise it here too.
    if ban.broken_elsewhere is not None:
        raise RecompileError(ban.broken_elsewhere)


def explain(last: int = 10) -> Explanation:
    """Return the recent recompiles, each with every guard that failed. Print the result to read it.

    Args:
        last: How many to return. The last 64 are kept, until `torch.compiler.reset()`.
    """
    if not isinstance(last, int) or isinstance(last, bool):
        raise TypeError(f"last must be an int, not {type(last).__name__}")
    if last < 1:
        raise ValueError(f"last must be 1 or more, not {last}")
    with _lock:
        chosen, notes = list(_recent)[-last:], list(_cache_notes)[-last:]
    return Explanation([recompile for _, recompile in chosen], chosen[0][0] if chosen else 0, notes)
