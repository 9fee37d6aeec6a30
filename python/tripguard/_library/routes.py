"""Lowers a source to the engine's steps."""

import operator
from collections.abc import Callable
from typing import Any

from tripguard import _core
from tripguard._engine import steps
from tripguard._engine.kinds import StepKind
from tripguard._library.hops import Hop, Path, Scope, checked_scope
from tripguard._torch import pytorch

Route = list[StepKind]


class Starts:
    """The first steps of a source. These hold their objects directly, so they run without a tree."""

    def __init__(self, locals: Scope, globals: Scope) -> None:
        self._locals, self._globals = checked_scope(locals, "locals"), checked_scope(globals, "globals")

    def local(self, name: str) -> Route:
        return [*self.held(self._locals), steps.DictItem(name)]

    def global_(self, name: str) -> Route:
        return [*self.held(self._globals), steps.DictItem(name)]

    def held(self, value: object) -> Route:
        return [steps.Constant(value)]


def _super(instance: object, after: type) -> object:
    return super(after, instance)


def _ordered_item(mapping: dict[object, object], key: object) -> object:
    """Ignores `__missing__`, as the `DictItem` step for a constant key does."""
    if not dict.__contains__(mapping, key):
        raise KeyError(key)
    return dict.__getitem__(mapping, key)


def _generator_state(device: str) -> object:
    return pytorch.required().default_generator_state(device)


def _deterministic_algorithms() -> bool:
    adapter = pytorch.adapter()
    return adapter is not None and adapter.deterministic_algorithms()


def combine(function: Callable[[Any, Any], object], operand: object, starts: Starts) -> Route:
    """The step to `function(parent, operand)`."""
    way = route(operand, starts) if isinstance(operand, Path) else starts.held(operand)
    return [steps.Combine(function, tuple((it.name, tuple(vars(it).values())) for it in way))]


def lower(hop: Hop, starts: Starts) -> Route:
    kind, argument = hop
    match kind:
        case steps.Local:
            return starts.local(argument)
        case "random_value":
            return starts.local(hop.spell(""))
        case "global" | "constant":
            return starts.global_(argument)
        case "generator_state":
            return [steps.Constant(argument), steps.Apply(_generator_state)]
        case "deterministic_algorithms":
            return [steps.Constant(_deterministic_algorithms), steps.Call()]
        case steps.Item if not _core.is_constant(argument):
            return combine(operator.getitem, argument, starts)
        case "ordered_item" if not _core.is_constant(argument):
            return combine(_ordered_item, argument, starts)
        case "ordered_item":
            return [steps.DictItem(argument)]
        case "super":
            return combine(_super, argument, starts)
        case "negate":
            return [steps.Apply(operator.neg)]
        case str():
            raise LookupError("the shape environment has no value")
        case steps.Size | steps.Stride | steps.StorageOffset:
            pytorch.adapter()  # loading it tells the engine how to read tensors
    return [kind(*[argument][: len(kind.types)])]


def route(source: Path, starts: Starts) -> Route:
    return [step for hop in source._hops for step in lower(hop, starts)]


def fetch(source: Path, locals: Scope, globals: Scope) -> Any:
    starts, value, name = Starts(locals, globals), None, ""
    for hop in source._hops:
        name = hop.spell(name)
        for step in lower(hop, starts):
            try:
                value = step.native()(value)
            except LookupError:
                within = "" if name == source.name else f", so neither has {source.name}"
                raise LookupError(f"{name} has no value in this scope{within}") from None
    return value
