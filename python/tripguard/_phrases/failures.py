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
    """Pairs of a source and a mismatch. `below(step)` spells the source one step below the failing one.

    The list is empty if the guard's kind cannot describe the failure.
    """
    if failure.what == "step":
        return [(source, Mismatch(PRESENT, ABSENT))]
    guard = GuardKind.of(built.node(failure.position).guards[failure.number])
    try:
        found = list(guard.mismatches(failure.values[0] if failure.values else None))
    except Exception:  # any operation on a user's value may raise
        return []
    return [
        (fill(it.part, source, guard, summary) if isinstance(it.part, str) else str(below(it.part)), it)
        for it in found
    ]
