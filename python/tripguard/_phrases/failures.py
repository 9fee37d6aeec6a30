"""Turns a failing step or guard into differences: a source, with its old and its new value."""

from collections.abc import Callable
from typing import Any

from tripguard._engine.builder import Built, Failure
from tripguard._engine.kinds import ABSENT, PRESENT, GuardKind, Mismatch, StepKind
from tripguard._phrases.spelling import fill
from tripguard._phrases.values import summary


def mismatches(
    built: Built[Any], failure: Failure, source: str, below: Callable[[StepKind], object]
) -> list[tuple[str, Mismatch]]:
    """Each comes with the source that it is about. `below` spells the source one step from the failing one.

    It is empty where the table of kinds has no words for the failure.
    """
    if failure.what == "step":
        return [(source, Mismatch(PRESENT, ABSENT))]
    guard = GuardKind.of(built.node(failure.position).guards[failure.number])
    try:
        found = list(guard.mismatches(failure.values[0] if failure.values else None))
    except Exception:  # the value is the user's, and may raise at anything
        return []
    return [
        (fill(it.part, source, guard, summary) if isinstance(it.part, str) else str(below(it.part)), it)
        for it in found
    ]
