"""Sources: how a value is reached from a scope."""

import dataclasses
import enum
import operator
import re
from collections.abc import Container
from typing import Any, ClassVar, final

from tripguard import _core
from tripguard._engine import steps
from tripguard._library import keys, parser
from tripguard._library.checks import Scope, checked
from tripguard._library.routes import Operation, Route, Starts
from tripguard._torch import pytorch

# A constant cannot have one of these names, since `parse` would read it as something else.
_RESERVED = re.compile(r"L|G|Ellipsis|__.*|random_value_.*|generator_state_.*")
NO_VALUE = "the shape environment has no value"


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
class Source:
    """An immutable path from a scope to a value. Start one with a static method, such as `Source.local`."""

    name: str
    """The path in Dynamo's spelling."""
    origin: Origin
    via_module: bool
    """Whether the path goes through a module, FSDP or not."""
    via_fsdp: bool
    _hops: tuple[tuple[str, Route], ...] = dataclasses.field(hash=False)
    """For each value on the way, its name and the steps to it from the one before."""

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
        checked(name, str, "a local's name")
        return _root(Origin.LOCAL, f"L[{name!r}]", steps.Local(name, 0))

    @staticmethod
    def global_(name: str) -> "Source":
        """`G['name']`"""
        checked(name, str, "a global's name")
        return _root(Origin.GLOBAL, f"G[{name!r}]", "globals", steps.DictItem(name))

    @staticmethod
    def weak_global(name: str) -> "Source":
        """`G['name']()`: the object behind a global weak reference, or None once it has died."""
        return Source.global_(name)._then(f"G[{name!r}]()", steps.Referent())

    @staticmethod
    def constant(name: str) -> "Source":
        """`name`: a value that the tracer has put among the globals."""
        if not keys.is_plain_name(checked(name, str, "a constant's name")) or _RESERVED.fullmatch(name):
            raise ValueError(f"{name!r} cannot be the name of a constant")
        return _root(Origin.CONSTANT, name, "globals", steps.DictItem(name))

    @staticmethod
    def random_value(index: int) -> "Source":
        """`random_value_0`: the result of a random call, which the caller passes among the locals."""
        name = "random_value_" + str(_count(index, "a random value's index"))
        return _root(Origin.RANDOM_VALUE, name, steps.Local(name, 0))

    @staticmethod
    def generator_state(device: str = "cpu") -> "Source":
        """`generator_state_cpu`: the state of PyTorch's default generator for a device, as bytes."""
        if not re.fullmatch(r"[a-z]+(:(0|[1-9][0-9]{0,3}))?", checked(device, str, "a device")):
            raise ValueError(f"{device!r} is no device, such as 'cpu' or 'cuda:0'")
        name = f"generator_state_{device.replace(':', '_')}"
        return _root(Origin.RANDOM_VALUE, name, steps.Constant(device), steps.Apply(_generator_state))

    @staticmethod
    def deterministic_algorithms() -> "Source":
        """Whether PyTorch is set to use deterministic algorithms."""
        name = "___are_deterministic_algorithms_enabled()"
        return _root(Origin.GLOBAL, name, steps.Constant(None), steps.Apply(_is_deterministic))

    @staticmethod
    def shape_env() -> "Source":
        """The shape environment. It has no value, and its name is empty."""
        return _root(Origin.SHAPE_ENV, "")

    @staticmethod
    def parse(name: str) -> "Source":
        """The source with this name. Nothing is run. Raises SyntaxError, whose `offset` is the column."""
        return parser.parse(Source, name)  # type: ignore[no-any-return]

    def attr(self, name: str) -> "Source":
        """`self.name`"""
        is_plain = keys.is_plain_name(checked(name, str, "an attribute's name"))
        return self._then(
            f"{self}.{name}" if is_plain else f"getattr({self}, {name!r})", steps.Attribute(name)
        )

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
        step = steps.Item(key) if _core.is_constant(key) else Operation(operator.getitem, route_to(key))
        return self._then(f"{self}[{_spell(key)}]", step)

    def ordered_item(self, key: object) -> "Source":
        """`OrderedDict.__getitem__(self, key)`, whatever a subclass does."""
        step = steps.DictItem(key) if _core.is_constant(key) else Operation(_ordered_item, route_to(key))
        return self._then(f"___odict_getitem({self}, {_spell(key)})", step)

    def tuple_iterator_item(self, index: int) -> "Source":
        """The item that a tuple's iterator would give after `index` others. It does not advance."""
        step = steps.TupleIteratorItem(_count(index, "an iterator's index"))
        return self._then(f"___tuple_iterator_getitem({self}, {index})", step)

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
        return self._then(f"type({self})", steps.Type())

    def super(self, after: "Source") -> "Source":
        """`super(after, self)`"""
        step = Operation(_super, route_to(checked(after, Source, "the class")))
        return self._then(f"super({after}, {self})", step)

    def __neg__(self) -> "Source":
        return self._then(f"{self}.__neg__()", steps.Apply(operator.neg))

    def size(self, dimension: int) -> "Source":
        """`self.size()[dimension]`, of a tensor."""
        return self._then(f"{self}.size()[{_dimension(dimension)}]", steps.Size(dimension))

    def stride(self, dimension: int) -> "Source":
        """`self.stride()[dimension]`, of a tensor."""
        return self._then(f"{self}.stride()[{_dimension(dimension)}]", steps.Stride(dimension))

    def storage_offset(self) -> "Source":
        """`self.storage_offset()`, of a tensor."""
        return self._then(f"{self}.storage_offset()", steps.StorageOffset())

    def module(self, *, fsdp: bool = False) -> "Source":
        """The same path, marked as leading to a module. Each source made from it keeps the mark."""
        return _make(self.name, self.origin, True, self.via_fsdp or bool(fsdp), self._hops)

    def fetch(self, locals: Scope | None = None, globals: Scope | None = None) -> Any:
        """The value in this scope. Raises LookupError if there is none."""
        starts, value = Starts({} if locals is None else locals, {} if globals is None else globals), None
        if not self.name:
            raise LookupError(NO_VALUE)
        for name, route in self._hops:
            for step in starts.lower(route):
                try:
                    value = step.native()(value)
                except LookupError:
                    within = "" if name == self.name else f", so neither has {self.name}"
                    raise LookupError(f"{name} has no value in this scope{within}") from None
        return value

    def _then(self, name: str, *route: Any) -> "Source":
        if not self.name:
            raise ValueError(NO_VALUE)
        return _make(name, self.origin, self.via_module, self.via_fsdp, (*self._hops, (name, route)))


def route_to(operand: object) -> Route:
    """The steps to the value of a source, or to any other object itself."""
    if not isinstance(operand, Source):
        return (steps.Constant(operand),)
    if not operand.name:
        raise ValueError(NO_VALUE)
    return tuple(step for _, route in operand._hops for step in route)


def _spell(key: object) -> str:
    return key.name if isinstance(key, Source) else keys.spell(key)


def _super(instance: object, after: type) -> object:
    return super(after, instance)


def _ordered_item(mapping: dict[object, object], key: object) -> object:
    """Ignores `__missing__`, as the `DictItem` step for a constant key does."""
    if not dict.__contains__(mapping, key):
        raise KeyError(key)
    return dict.__getitem__(mapping, key)


def _generator_state(device: str) -> object:
    return pytorch.required().default_generator_state(device)


def _is_deterministic(_: None) -> bool:
    adapter = pytorch.adapter()
    return adapter is not None and adapter.deterministic_algorithms()


def _dimension(value: int) -> int:
    if abs(checked(value, int, "a dimension")) >= 2**31:
        raise ValueError(f"no tensor has a dimension {value}")
    return value


def _make(*values: object) -> Source:
    source = object.__new__(Source)
    for field, value in zip(Source.__slots__, values, strict=True):
        object.__setattr__(source, field, value)
    return source


def _root(origin: Origin, name: str, *route: Any) -> Source:
    return _make(name, origin, False, False, ((name, route),))


def as_source(source: object, local_names: Container[str] = ()) -> Source:
    if isinstance(source, Source):
        return source
    if type(source) is not str:
        raise TypeError(f"expected a Source or its name, not {type(source).__qualname__}")
    return parser.parse(Source, source, local_names)  # type: ignore[no-any-return]
