"""Lowers a source to the engine's steps."""

import operator
from collections.abc import Callable
from typing import Any, Protocol

from tripguard import _core
from tripguard._library import pytorch
from tripguard._library.sources import Hop, Scope, Source

# Each step is a kind and its arguments.
Route = list[tuple[str, tuple[object, ...]]]


class Starts(Protocol):
    """The ways out of a tree's root."""

    def local(self, name: str) -> Route: ...
    def global_(self, name: str) -> Route: ...
    def held(self, value: object) -> Route: ...


def _super(instance: object, after: type) -> object:
    return super(after, instance)


def _ordered_item(mapping: dict[object, object], key: object) -> object:
    """As the step for a constant key does, this passes over `__missing__`."""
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
    way = route(operand, starts) if isinstance(operand, Source) else starts.held(operand)
    return [("combine", (function, *way))]


def steps(hop: Hop, starts: Starts) -> Route:
    kind, argument = hop
    match kind:
        case "local":
            return starts.local(argument)
        case "random_value":
            return starts.local(hop.spell(""))
        case "global" | "constant":
            return starts.global_(argument)
        case "generator_state":
            return [("constant", (argument,)), ("apply", (_generator_state,))]
        case "deterministic_algorithms":
            return [("constant", (_deterministic_algorithms,)), ("call", ())]
        case "shape_env":
            raise LookupError("the shape environment has no value")
        case "item" if not _core.is_constant(argument):
            return combine(operator.getitem, argument, starts)
        case "ordered_item" if not _core.is_constant(argument):
            return combine(_ordered_item, argument, starts)
        case "ordered_item":
            return [("dict_item", (argument,))]
        case "super":
            return combine(_super, argument, starts)
        case "negate":
            return [("apply", (operator.neg,))]
        case "size" | "stride" | "storage_offset":
            pytorch.adapter()  # which tells the engine what a tensor is
    return [(kind, () if kind in ("type", "referent", "storage_offset") else (argument,))]


def route(source: Source, starts: Starts) -> Route:
    return [step for hop in source._hops for step in steps(hop, starts)]


class _Dicts:
    """Starts for steps that are called on their own, with no scope."""

    def __init__(self, locals: Scope, globals: Scope) -> None:
        for what, scope in (("locals", locals), ("globals", globals)):
            if not isinstance(scope, dict):
                raise TypeError(f"the {what} must be a dict, not {type(scope).__qualname__}")
        self._locals = locals
        self._globals = globals

    def local(self, name: str) -> Route:
        return [*self.held(self._locals), ("dict_item", (name,))]

    def global_(self, name: str) -> Route:
        return [*self.held(self._globals), ("dict_item", (name,))]

    def held(self, value: object) -> Route:
        return [("constant", (value,))]


def fetch(source: Source, locals: Scope, globals: Scope) -> Any:
    starts, value, name = _Dicts(locals, globals), None, ""
    for hop in source._hops:
        name = hop.spell(name)
        for kind, arguments in steps(hop, starts):
            try:
                value = _core.Step(kind, *arguments)(value)
            except LookupError:
                within = "" if name == source.name else f", so neither has {source.name}"
                raise LookupError(f"{name} has no value in this scope{within}") from None
    return value
