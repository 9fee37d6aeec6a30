"""Gives the library's failing guards as `Difference`s, which hold the old and the new object."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, final

from tripguard._engine import steps
from tripguard._engine.builder import Built, Failure
from tripguard._engine.kinds import ABSENT, UNKNOWN, Described, ObjectAt, StepKind
from tripguard._phrases import failures
from tripguard._phrases.spelling import spell
from tripguard._phrases.values import describe, summary
from tripguard._torch import pytorch


@final
class Difference(NamedTuple):
    """One difference. A value that is absent, or was not kept alive, is a string that describes it."""

    path: str
    old: Any
    new: Any

    def __str__(self) -> str:
        old, new = (summary(it, 6, detailed=True) for it in (self.old, self.new))
        return f"{self.path or '<root>'}: {old} -> {new}"


def weakly(value: object, callback: Callable[[Any], object] | None = None) -> "weakref.ref[Any] | None":
    """A weak reference, or None if there can be none or it would break `swap_tensors` or `resize`."""
    if type(value).__weakrefoffset__ == 0 or pytorch.is_tensor(value) or pytorch.is_array(value):
        return None
    return weakref.ref(value, callback)


class WeakValue:
    """Remembers an object for reports without keeping it alive. A freed one is recalled as text."""

    __slots__ = ("_description", "_reference")

    def __init__(self, value: object) -> None:
        self._description = describe(value)
        self._reference = None if self._description is value else weakly(value)

    def recall(self) -> object:
        alive = None if self._reference is None else self._reference()
        return self._description if alive is None else alive


class Note(NamedTuple):
    """What a report needs to know of one guard, besides the guard's own arguments."""

    path: str
    old: Any = UNKNOWN
    """The example's value, for a guard that keeps only its address, or nothing of it."""
    differ: Callable[..., Iterable[Difference]] | None = None
    """If set, `differ(path, old, *values)` gives the differences in place of the guard's `mismatches`."""
    covers: bool = False
    """A failure means that the value was replaced, so failures of its parts are not listed."""
    keys_are_names: bool = False

    def recall(self) -> object:
        return self.old.recall() if type(self.old) is WeakValue else self.old

    def below(self, step: StepKind) -> str:
        is_name = self.keys_are_names and isinstance(step, steps.Item)
        return spell(self.path, steps.Attribute(str(vars(step)["key"])) if is_name else step)


def as_a_whole(path: str, old: object, value: object) -> list[Difference]:
    return [Difference(path, old, value)]


def _differences(built: Built[Note], failure: Failure, note: Note) -> Iterable[Difference]:
    values = failure.values if failure.what == "relation" else failure.values or [None]
    if note.differ is not None:
        return note.differ(note.path, note.recall(), *values)
    found = [
        Difference(path, note.recall() if type(it.old) is ObjectAt else it.old, it.new)
        for path, it in failures.mismatches(built, failure, note.path, note.below)
    ]
    return found if found or note.old is UNKNOWN else as_a_whole(note.path, note.recall(), values[0])


def explain(built: Built[Note], locals: dict[str, Any], *known: Difference) -> list[Difference]:
    """The first difference for each path, from the failing guards and then from those that are `known`."""
    found: list[Difference] = []
    unexplained: list[Difference] = []
    covered = range(0)
    for failure in built.failures(locals):
        what, position, _, values = failure
        if what != "relation" and position in covered:
            continue
        if what == "step":
            found.append(Difference(built.subjects[position].path, built.subjects[position].recall(), ABSENT))
            continue
        (note,) = built.notes_of(failure)
        found += _differences(built, failure, note)
        unexplained.append(Difference(note.path, Described("other contents"), next(iter(values), None)))
        if note.covers:
            covered = range(position, position + built.node(position).size)
    by_path: dict[str, Difference] = {}
    for change in (*(found or unexplained), *known):
        by_path.setdefault(change.path, change)
    return list(by_path.values())
