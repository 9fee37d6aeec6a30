"""The steps of a source, and how they are tied to a scope."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

from tripguard._engine import steps
from tripguard._engine.kinds import StepKind
from tripguard._library.checks import Scope, checked_scope
from tripguard._torch import pytorch


class Operation(NamedTuple):
    """The step to `function(value, operand)`."""

    function: Callable[[Any, Any], object]
    operand: "Route"


Route = Iterable[StepKind | Operation | Literal["globals"]]


class Starts:
    """The first steps of a source. These hold their objects directly, so they run without a tree."""

    def __init__(self, locals: Scope, globals: Scope) -> None:
        self._locals, self._globals = checked_scope(locals, "locals"), checked_scope(globals, "globals")

    def local(self, name: str) -> list[StepKind]:
        return [*self.held(self._locals), steps.DictItem(name)]

    def held(self, value: object) -> list[StepKind]:
        return [steps.Constant(value)]

    def lower(self, route: Route) -> Iterator[StepKind]:
        """The engine's steps for a route in this scope."""
        for step in route:
            match step:
                case "globals":
                    yield from self.held(self._globals)
                case steps.Local(name):
                    yield from self.local(name)
                case steps.Constant(value):
                    yield from self.held(value)
                case Operation(function, operand):
                    way = tuple((it.name, tuple(vars(it).values())) for it in self.lower(operand))
                    yield steps.Combine(function, way)
                case _:
                    if isinstance(step, steps.Size | steps.Stride | steps.StorageOffset):
                        pytorch.adapter()  # loading it tells the engine how to read tensors
                    yield step
