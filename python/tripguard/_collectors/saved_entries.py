"""The cache on disk in reports: it implements `saving.context.Wording`, and passes on the cache's events."""

import time
from collections.abc import Callable
from typing import Any

from tripguard._collectors import lines, observers, phases
from tripguard._collectors.changes import Describer
from tripguard._collectors.observers import Miss
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.lowering.draft import Note
from tripguard._dynamo.runtime.entries import managed_entry
from tripguard._dynamo.saving import events
from tripguard._engine.builder import Built, Failure
from tripguard._phrases.spelling import naming_a_hook
from tripguard._reports import history
from tripguard._reports.grouping import essential
from tripguard._reports.wording import place
from tripguard._stats import tally

_TITLES = {"rejected": "No saved entry fitted", "unsaveable": "Its entry could not be saved"}


def is_auditing() -> bool:
    return any(it.feature == "audit" for it in observers.observers)


def speller(frame: Any, built: Built[Note]) -> Callable[[int], str]:
    sources = Miss.of(frame).function.speller(built.tree)
    return lambda position: naming_a_hook(str(sources.at(position)))


def differences(frame: Any, built: Built[Note], failures: list[Failure]) -> list[str]:
    changes = essential(Describer(built, failures, Miss.of(frame).function, frame.f_locals).changes())
    texts = dict.fromkeys(f"{it.source}: {it.before} -> {it.after}" for it in changes)
    return list(texts)[: events.MOST_REASONS]


def title(frame: Any) -> str:
    function = Miss.of(frame).function
    return f"{function.name} ({place(function.defined_at)})"


def line(frame: Any, stack: Any) -> str:
    return place(lines.relied_on(Note([], stack, False)) or Miss.of(frame).function.defined_at)


def _hear(frame: Any, event: events.Event) -> None:
    miss = Miss.of(frame)
    if event.kind == "loaded":
        miss.was_loaded, loading = True, phases.Clock()
        loading.stop()
        loading.began, loading.phases["loading"] = time.perf_counter() - event.seconds, event.seconds
        tally.compile_seconds += loading.seconds
        observers.tell_served(miss, event.manager, managed_entry(event.manager), loading)
    elif event.kind in _TITLES and (clock := phases.current()):
        clock.cache_notes.append(note := f"{_TITLES[event.kind]}: {'; '.join(event.reasons)}")
        history.add_cache_note(f"{title(frame)}. {note}")


def install(patches: Patches) -> None:
    events.listeners.append(_hear)
    patches.on_undo(lambda: events.listeners.remove(_hear))
