"""Every kind of guard over several values. `src/guard/relation.h` says what each means."""

from collections.abc import Callable

from tripguard._engine.kinds import RelationKind


class Same(RelationKind):
    """All are one object."""


class Apart(RelationKind):
    labels: list[int]
    by_value: bool


class Predicate(RelationKind):
    function: Callable[..., object]


class ByLayout(RelationKind):
    function: Callable[..., object]
    separate_is_enough: bool


class Expression(RelationKind):
    program: tuple[object, ...]
