"""The base classes of the table of kinds, which is declared in `steps`, `guards` and `relations`.

Each kind is a class named after a C++ kind, whose fields are that kind's arguments, in order. Its instances
build the engine's objects, describe them in reports, and tell the property tests what to generate.
"""

import inspect
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, ClassVar, NamedTuple, Self, dataclass_transform

from tripguard import _core

Address = Annotated[int, "the id() of an object, which the guard does not keep alive"]
Function = Callable[[Any], object]
Query = Callable[[], object]


class Described(str):
    """Text that describes a value which was not kept."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<{self!s}>"


ABSENT, PRESENT, UNKNOWN = Described("absent"), Described("present"), Described("(as compiled)")


class ObjectAt(NamedTuple):
    """A placeholder for a value of which a guard knows only the address."""

    address: int


class Mismatch(NamedTuple):
    """One way in which a value fails a guard."""

    old: Any
    new: Any
    part: "str | StepKind" = "{0}"
    """What differs: a step from the value, or a template in which `{0}` is the value's source."""
    cause: str = ""
    """A key of `_reports.advice.ADVICE`, or another label. If empty, it is inferred from the value."""


@dataclass_transform()
class Kind:
    name: ClassVar[str]
    types: ClassVar[dict[str, Any]]
    """The type of each argument, by its name."""
    table: ClassVar[dict[str, type[Self]]]
    __match_args__: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls: Any) -> None:
        cls.name = re.sub(r"(?<!^)(?=[A-Z])", "_", cls.__name__).lower()
        if Kind in cls.__bases__:
            cls.table, cls.types = {}, {}
        else:
            cls.table[cls.name], cls.types = cls, cls.types | inspect.get_annotations(cls)
        cls.__match_args__ = tuple(cls.types)  # type: ignore[misc]

    # Like a dataclass's. Real dataclasses are slow to define: these would take a third of `enable()`.
    def __init__(self, *arguments: object, **named: object) -> None:
        if named:
            arguments += tuple(named.pop(it) for it in self.__match_args__[len(arguments) :] if it in named)
        if named or len(arguments) != len(self.__match_args__):
            raise TypeError(f"{self.name} takes ({', '.join(self.types)})")
        self.__dict__ = dict(zip(self.__match_args__, arguments, strict=False))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, vars(self).values()))})"

    @classmethod
    def of(cls, native: _core.Step | _core.Guard) -> Self:
        """The Python form of one of the engine's steps or guards."""
        return cls.table[native.kind](*native.arguments)


class StepKind(Kind):
    spelling: ClassVar[str] = "{0}<derived>"
    """How a program writes the step. `{0}` is the source so far, and the arguments go by their names."""

    def native(self) -> _core.Step:
        return _core.Step(self.name, *vars(self).values())


class GuardKind(Kind):
    requirement: ClassVar[str] = ""
    """What a profile calls the guard. The arguments go by their names. By default, Dynamo's own text."""

    def native(self) -> _core.Guard:
        return _core.Guard(self.name, *vars(self).values())

    def mismatches(self, value: Any) -> Iterable[Mismatch]:
        """How a failing value differs. It may raise. If it is empty, reports use Dynamo's text."""
        return ()


class RelationKind(Kind):
    def __call__(self, operands: list[int]) -> _core.Relation:
        """The engine's relation between the values at these positions of a tree."""
        relation: _core.Relation = getattr(_core.Relation, self.name)(operands, *vars(self).values())
        return relation
