"""Passes the events of the cache on disk to `explain()` and to the observers."""

import threading
import time
import types
from typing import Any

from tripguard._collectors.observers import Miss, notify
from tripguard._collectors.phases import Clock
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.runtime.entries import managed_entry
from tripguard._dynamo.saving import events
from tripguard._reports import history
from tripguard._reports.wording import counted, place
from tripguard._stats import tally

_MOST_REASONS = 5
_TITLES = {"rejected": "No saved entry fitted", "unsaveable": "Its entry could not be saved"}


class _Pending(threading.local):
    """The notes of each miss that is under way, by the address of its code."""

    def __init__(self) -> None:
        self.notes: dict[int, list[str]] = {}


_pending = _Pending()


def take_notes(code: types.CodeType) -> tuple[str, ...]:
    return tuple(_pending.notes.pop(id(code), ()))


def _loaded(miss: Miss, event: events.Event) -> None:
    clock = Clock()
    clock.stop()
    clock.began, clock.phases["loading"] = time.perf_counter() - event.seconds, event.seconds
    tally.compile_seconds += clock.seconds
    miss.was_loaded, manager = True, event.manager
    manager._tripguard_function = miss.function
    notify(lambda observer: observer.served(miss, manager, managed_entry(manager), clock))


def _hear(frame: Any, event: events.Event) -> None:
    miss = Miss.of(frame)
    if event.kind == "loaded":
        _loaded(miss, event)
    elif event.kind in _TITLES:
        note = f"{_TITLES[event.kind]}: {'; '.join(event.reasons[:_MOST_REASONS])}"
        if (more := len(event.reasons) - _MOST_REASONS) > 0:
            note += f"; and {counted(more, 'more reason')}"
        _pending.notes.setdefault(id(miss.code), []).append(note)
        history.add_cache_note(f"{miss.function.name} ({place(miss.function.defined_at)}). {note}")


def install(patches: Patches) -> None:
    events.listeners.append(_hear)
    patches.on_undo(lambda: events.listeners.remove(_hear))
