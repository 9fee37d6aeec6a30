"""Every kind of step. `src/source/*_steps.cpp` has the C++ type of each, and `kinds` explains the form."""

import functools
from collections.abc import Callable
from typing import Annotated, Any

from tripguard._engine.kinds import Function, StepKind


class Local(StepKind):
    variable: str
    slot: int
    spelling = "{variable}"


class Locals(StepKind):
    """The dict of all locals."""


class Constant(StepKind):
    value: object


class Attribute(StepKind):
    attribute: str
    spelling = "{0}.{attribute}"


class GenericAttribute(Attribute):
    """As `object.__getattribute__` finds it."""


class TypeLookup(Attribute):
    """What a class's MRO holds under the name, with no descriptor run."""


class InstanceDict(StepKind):
    spelling = "{0}.__dict__"


class TypeDict(InstanceDict):
    """The real dict of a class."""


class Type(StepKind):
    spelling = "{0}.__class__"


class TypeMro(StepKind):
    spelling = "{0}.__mro__"


class Code(StepKind):
    spelling = "{0}.__code__"


class Closure(StepKind):
    spelling = "{0}.__closure__"


class Defaults(StepKind):
    spelling = "{0}.__defaults__"


class Kwdefaults(StepKind):
    spelling = "{0}.__kwdefaults__"


class Referent(StepKind):
    spelling = "{0}()"


class Call(StepKind):
    spelling = "{0}()"


class Apply(StepKind):
    function: Function


class Spelled(functools.partial[Any]):
    """A function for `Apply` that says how a program writes its step."""

    @property
    def spelling(self) -> str:
        raise NotImplementedError


class Combine(StepKind):
    """`function(value, operand)`. `route` leads to the operand, as each step's name and arguments."""

    function: Callable[[Any, Any], object]
    route: tuple[tuple[str, tuple[object, ...]], ...]


class Item(StepKind):
    key: object
    spelling = "{0}[{key}]"


class DictItem(Item):
    """As `dict` itself finds it, without `__missing__`."""


class ListItem(Item):
    key: int


class TupleItem(Item):
    key: int


class DictKeyAt(StepKind):
    index: int
    spelling = "{0}.keys()[{index}]"


class DictValueAt(StepKind):
    index: int
    spelling = "{0}.values()[{index}]"


class SetItem(StepKind):
    index: int
    spelling = "{0}<member {index}>"


class TupleIteratorItem(StepKind):
    index: int
    spelling = "{0}<item {index}>"


class Grad(StepKind):
    spelling = "{0}.grad"


class Size(StepKind):
    dimension: int
    spelling = "{0}.size({dimension})"


class Stride(StepKind):
    dimension: int
    spelling = "{0}.stride({dimension})"


class StorageOffset(StepKind):
    spelling = "{0}.storage_offset()"


class Storage(StepKind):
    """The address of a tensor's storage."""

    spelling = "{0}.untyped_storage()"


class TensorField(StepKind):
    offset: Annotated[int, "in a tensor's Python object, where the caller has proven that an object lies"]
