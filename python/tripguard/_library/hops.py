"""The parts that a source is made of, and how each is spelled."""

import re
from typing import Any, NamedTuple

from tripguard._engine import steps
from tripguard._engine.kinds import StepKind
from tripguard._library import keys
from tripguard._phrases.spelling import fill

Scope = dict[str, Any]

RANDOM_VALUE = re.compile(r"random_value_(0|[1-9][0-9]{0,17})")
GENERATOR_STATE = re.compile(r"generator_state_([a-z]+)(?:_(0|[1-9][0-9]{0,17}))?")

# Dynamo's spelling of the hops that are not a single step: `{0}` is the name so far, `{1}` the argument.
_SPELLINGS = {
    "global": "G[{1}]",
    "deterministic_algorithms": "___are_deterministic_algorithms_enabled()",
    "shape_env": "",
    "ordered_item": "___odict_getitem({0}, {1})",
    "super": "super({1}, {0})",
    "negate": "{0}.__neg__()",
}


class Path:
    """The base class of `Source`, for the modules that `sources` imports."""

    __slots__ = ()
    name: str
    _hops: "tuple[Hop, ...]"


class Hop(NamedTuple):
    """One part of a source. `kind` is a step class, or a name for a sequence of steps (see `routes`)."""

    kind: type[StepKind] | str
    argument: Any = None

    def spell(self, base: str) -> str:
        kind, argument = self
        text = argument.name if isinstance(argument, Path) else keys.spell(argument)
        if kind is steps.Attribute and not keys.is_plain_name(argument):
            return f"getattr({base}, {text})"
        if not isinstance(kind, str):
            step = kind(*[argument, 0][: len(kind.types)])
            return fill(kind.dynamo_spelling or kind.spelling, base, step, lambda _: text)
        if kind in ("random_value", "generator_state"):
            return f"{kind}_{argument}".replace(":", "_")
        return str(argument) if kind == "constant" else _SPELLINGS[kind].format(base, text)


def checked(value: Any, kind: type, what: str) -> Any:
    if type(value) is not kind:
        raise TypeError(f"{what} must be {kind.__name__}, not {type(value).__qualname__}")
    return value


def checked_scope(scope: object, what: str) -> Scope:
    if not isinstance(scope, dict):
        raise TypeError(f"the {what} must be a dict, not {type(scope).__qualname__}")
    return scope
