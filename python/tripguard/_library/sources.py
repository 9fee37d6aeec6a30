"""Sources: how a value is reached from a scope."""

import builtins
import dataclasses
import enum
import re
from collections.abc import Container
from typing import Any, ClassVar, final

from tripguard._engine import steps
from tripguard._engine.kinds import StepKind
from tripguard._library import keys, parser, routes
from tripguard._library.hops import Hop, Path, Scope, checked

# A constant cannot have one of these names, since `parse` would read it as something else.
_RESERVED = re.compile(r"L|G|Ellipsis|__.*|random_value_.*|generator_state_.*")


class Origin(enum.Enum):
    """Where a source starts."""

    LOCAL = "local"
    GLOBAL = "global"
    CONSTANT = "constant"
    RANDOM_VALUE = "random value"
    SHAPE_ENV = "shape environment"


def _count(value: int, what: str) -> int:
    if not 0 <= checked(value, int, what) < 10**18:
        raise ValueError(f"{what} must be from 0 to 10**18, not {value}")
    return value


@final
@dataclasses.dataclass(frozen=True, slots=True, init=False, repr=False)
class Source(Path):
    """An immutable path from a scope to a value. Start one with a static method, such as `Source.local`."""

    name: str
    """The path in Dynamo's spelling."""
    origin: Origin
    via_module: bool
    """Whether the path goes through a module, FSDP or not."""
    via_fsdp: bool
    _hops: tuple[Hop, ...] = dataclasses.field(hash=False)

    __iter__: ClassVar[None] = None  # or `__getitem__` would make an endless sequence

    def __init__(self, *_: object, **__: object) -> None:
        raise TypeError("make a Source with Source.local(), Source.parse() or another of its static methods")

    def __repr__(self) -> str:
        return f"Source({self.name!r})"

    def __str__(self) -> str:
        return self.name

    @staticmethod
    def local(name: str) -> "Source":
        """`L['name']`"""
        return _root(Origin.LOCAL, Hop(steps.Local, checked(name, str, "a local's name")))

    @staticmethod
    def global_(name: str) -> "Source":
        """`G['name']`"""
        return _root(Origin.GLOBAL, Hop("global", checked(name, str, "a global's name")))

    @staticmethod
    def weak_global(name: str) -> "Source":
        """`G['name']()`: the object behind a global weak reference, or None once it has died."""
        return Source.global_(name)._then(steps.Referent)

    @staticmethod
    def constant(name: str) -> "Source":
        """`name`: a value that the tracer has put among the globals."""
        if not keys.is_plain_name(checked(name, str, "a constant's name")) or _RESERVED.fullmatch(name):
            raise ValueError(f"{name!r} cannot be the name of a constant")
        return _root(Origin.CONSTANT, Hop("constant", name))

    @staticmethod
    def random_value(index: int) -> "Source":
        """`random_value_0`: the result of a random call, which the caller passes among the locals."""
        return _root(Origin.RANDOM_VALUE, Hop("random_value", _count(index, "a random value's index")))

    @staticmethod
    def generator_state(device: str = "cpu") -> "Source":
        """`generator_state_cpu`: the state of PyTorch's default generator for a device, as bytes."""
        if not re.fullmatch(r"[a-z]+(:(0|[1-9][0-9]{0,3}))?", checked(device, str, "a device")):
            raise ValueError(f"{device!r} is no device, such as 'cpu' or 'cuda:0'")
        return _root(Origin.RANDOM_VALUE, Hop("generator_state", device))

    @staticmethod
    def deterministic_algorithms() -> "Source":
        """Whether PyTorch is set to use deterministic algorithms."""
        return _root(Origin.GLOBAL, Hop("deterministic_algorithms"))

    @staticmethod
    def shape_env() -> "Source":
        """The shape environment. It has no value, and its name is empty."""
        return _root(Origin.SHAPE_ENV, Hop("shape_env"))

    @staticmethod
    def parse(name: str) -> "Source":
        """The source with this name. Nothing is run. Raises SyntaxError, whose `offset` is the column."""
        return parser.parse(Source, name)  # type: ignore[no-any-return]

    def attr(self, name: str) -> "Source":
        """`self.name`"""
        return self._then(steps.Attribute, checked(name, str, "an attribute's name"))

    def parameter(self, name: str) -> "Source":
        """`self.name`, for a parameter or buffer of a module. The name may be dotted: `layers.0.weight`."""
        source = self.module()
        for part in checked(name, str, "a parameter's name").split("."):
            if not part:
                raise ValueError(f"{name!r} is not the name of a parameter or buffer")
            source = source.attr(part)
        return source

    def __getitem__(self, key: object) -> "Source":
        """`self[key]`, by a constant, slice, enum member, class or Source."""
        return self._then(steps.Item, key)

    def ordered_item(self, key: object) -> "Source":
        """`OrderedDict.__getitem__(self, key)`, whatever a subclass does."""
        return self._then("ordered_item", key)

    def tuple_iterator_item(self, index: int) -> "Source":
        """The item that a tuple's iterator would give after `index` others. It does not advance."""
        return self._then(steps.TupleIteratorItem, _count(index, "an iterator's index"))

    def default(self, key: int | str) -> "Source":
        """A function's default argument: by its index in `__defaults__`, or by name if it is keyword-only."""
        if type(key) is str:
            return self.attr("__kwdefaults__")[key]
        return self.attr("__defaults__")[checked(key, int, "a default's index")]

    def cell(self, index: int) -> "Source":
        """The contents of one of a function's closure cells."""
        return self.attr("__closure__")[checked(index, int, "a cell's index")].attr("cell_contents")

    def type(self) -> "Source":
        """`type(self)`"""
        return self._then(steps.Type)

    def super(self, after: "Source") -> "Source":
        """`super(after, self)`"""
        return self._then("super", checked(after, Source, "the class"))

    def __neg__(self) -> "Source":
        return self._then("negate")

    def size(self, dimension: int) -> "Source":
        """`self.size()[dimension]`, of a tensor."""
        return self._then(steps.Size, _dimension(dimension))

    def stride(self, dimension: int) -> "Source":
        """`self.stride()[dimension]`, of a tensor."""
        return self._then(steps.Stride, _dimension(dimension))

    def storage_offset(self) -> "Source":
        """`self.storage_offset()`, of a tensor."""
        return self._then(steps.StorageOffset)

    def module(self, *, fsdp: bool = False) -> "Source":
        """The same path, marked as leading to a module. Each source made from it keeps the mark."""
        return _make(self.name, self.origin, True, self.via_fsdp or bool(fsdp), self._hops)

    def fetch(self, locals: Scope | None = None, globals: Scope | None = None) -> Any:
        """The value in this scope. Raises LookupError if there is none."""
        return routes.fetch(self, {} if locals is None else locals, {} if globals is None else globals)

    def _then(self, kind: "builtins.type[StepKind] | str", argument: object = None) -> "Source":
        if not self.name or (isinstance(argument, Source) and not argument.name):
            raise ValueError("the shape environment has no value")
        hop = Hop(kind, argument)
        return _make(hop.spell(self.name), self.origin, self.via_module, self.via_fsdp, (*self._hops, hop))


def _dimension(value: int) -> int:
    if abs(checked(value, int, "a dimension")) >= 2**31:
        raise ValueError(f"no tensor has a dimension {value}")
    return value


def _make(*values: object) -> Source:
    source = object.__new__(Source)
    for field, value in zip(Source.__slots__, values, strict=True):
        object.__setattr__(source, field, value)
    return source


def _root(origin: Origin, hop: Hop) -> Source:
    return _make(hop.spell(""), origin, False, False, (hop,))


def as_source(source: object, local_names: Container[str] = ()) -> Source:
    if isinstance(source, Source):
        return source
    if type(source) is not str:
        raise TypeError(f"expected a Source or its name, not {type(source).__qualname__}")
    return parser.parse(Source, source, local_names)  # type: ignore[no-any-return]
