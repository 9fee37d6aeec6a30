"""Implements `saving.visits.Wording`: says, in the user's names, how a saved entry differs from a call."""

from collections.abc import Callable
from typing import Any

from tripguard._collectors import observers
from tripguard._collectors.changes import Describer
from tripguard._dynamo.lowering.draft import Note
from tripguard._engine.builder import Built, Failure


def is_auditing() -> bool:
    return any(it.feature == "audit" for it in observers.observers)


def speller(frame: Any, built: Built[Note]) -> Callable[[int], str]:
    sources = observers.Miss.of(frame).function.speller(built.tree)
    return lambda position: str(sources.at(position))


def differences(frame: Any, built: Built[Note], failures: list[Failure]) -> list[str]:
    describer = Describer(built, observers.Miss.of(frame).function)
    changes = (it for failure in failures for it in describer.changes(failure))
    return list(dict.fromkeys(f"{it.source}: {it.before} -> {it.after}" for it in changes))
