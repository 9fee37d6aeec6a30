"""Pickles the parts of an entry, with a call to `reading` in place of each object of this process's."""

import enum
import functools
import io
import pickle
import re
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from tripguard import _core
from tripguard._dynamo import names
from tripguard._dynamo.hooks import closures
from tripguard._dynamo.saving import descriptions, reading, secrets
from tripguard._dynamo.saving.errors import NotSaveable
from tripguard._dynamo.saving.locations import Location, Locations
from tripguard._objects.bytecode import nested_codes
from tripguard._objects.fingerprints import digest

_CONTAINERS = (tuple, list, set, frozenset, dict)
_SMALLEST_ADDRESS = 1 << 16
_PRINTED_ADDRESS = re.compile(" at 0x[0-9a-f]{6,}>")
_METHODS = (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)
# Classes that are saved by value: they compare by identity, but are nothing more than their fields.
_COPIED = (functools.partial, torch._C._dynamo.guards.GlobalStateGuard)


class Call:
    """Pickles as a call: reading the entry runs `function(*arguments)` once, and uses the result instead."""

    __slots__ = ("arguments", "function")

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self.function, self.arguments = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.arguments


def _nothing() -> None:
    """Gives the persistent id of the reader, for which `persistent_id` cannot itself return None."""


READER: Any = object()
"""A placeholder that becomes the `reading.Reader` when the entry is read."""

Special = Callable[["Writer", Any], Call | None]


def _package(module: object) -> str:
    return str(module).partition(".")[0]


class Writer(pickle.Pickler):
    """Writes the parts of one entry. A later part may share objects with an earlier one.

    Args:
        generated: The globals that Dynamo has added for the entry. Each is added again under a new name.
        addresses: What `id()` and `hash()` have given the traced code.
        spell: Gives the source at a position of the tree.
        specials: Each knows how to write some kinds of object, and gives None for the others.
    """

    def __init__(
        self,
        locations: Locations,
        generated: Mapping[str, object],
        hidden: secrets.Secrets,
        addresses: set[int],
        spell: Callable[[int], str],
        specials: list[Special],
    ) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, pickle.HIGHEST_PROTOCOL)
        self.locations = locations
        self.secrets = hidden
        self._generated, self._spell, self._specials = generated, spell, specials
        self._addresses = addresses
        self.bound: dict[int, Any] = {}
        """The objects written by reference, by address. `Reader.bound` will have their counterparts."""
        self._ties: list[Call] = []
        self._calls: dict[object, tuple[Call | None, object]] = {}

    def write(self, part: object) -> bytes:
        self._stream.__init__()  # type: ignore[misc]
        try:
            self.dump(part)
            while self._ties:
                ties, self._ties = self._ties, []
                self.dump(ties)
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise NotSaveable(f"a part of it cannot be pickled ({error!s:.200})") from error
        self.secrets.require_absent(data := self._stream.getvalue())
        return data

    def persistent_id(self, value: Any) -> Any:
        kind = type(value)
        if kind is int:
            is_known = value >= _SMALLEST_ADDRESS and value in self.locations.by_address
            return self.address(value) if is_known or value in self._addresses else None
        is_suspect = kind is str and self._addresses and value not in self._generated
        if is_suspect and any(str(it) in value or f"{it:x}" in value for it in self._addresses):
            raise NotSaveable("it turns an id() or a hash() into text, which differs in each process")
        if kind is str and _PRINTED_ADDRESS.search(value):
            raise NotSaveable(
                "it turns an object into text that has its address, which differs in each process"
            )
        if kind is str or kind is bytes:
            is_replaced = self.secrets.is_in(value) or (kind is str and value in self._generated)
            return self._once((kind, value), value, self._text) if is_replaced else None
        if kind is Call or value is None or kind in (bool, float, tuple, list, set, frozenset):
            return None
        return self._once(id(value), value, self._object)

    def _once(self, key: object, value: Any, make: Callable[[Any], Call | None]) -> Any:
        """Cache `make(value)`, so that the reader makes one object. Holding the value keeps its id in use."""
        if key not in self._calls:
            self._calls[key] = make(value), value
        return self._calls[key][0]

    def _text(self, text: str | bytes) -> Call:
        if isinstance(text, str) and text in self._generated:
            value = self._generated[text]
            held = self.reference(value) if type(value) in (dict, list, set) else value
            return Call(reading.add_global, READER, _Verbatim(text), held)
        if (name := self.secrets.variables.get(text)) is None:
            assert isinstance(text, str)
            if inner := self.secrets.value_inside(text):
                return Call(_joined, *text.partition(inner))
            start = (outer := self.secrets.value_around(text)).index(text)
            return Call(_sliced, outer, start, start + len(text))
        return Call(secrets.value_of, _Verbatim(name), secrets.fingerprint(name), isinstance(text, bytes))

    def _object(self, value: Any) -> Call | None:
        """The call that finds or remakes an object on loading, or None to have pickle copy it."""
        kind = type(value)
        if value is READER:
            return Call(_nothing)
        if kind is _Verbatim:
            return None
        if kind is dict:
            is_namespace = value is self.locations.globals.value or (
                "__name__" in value and names.name_of(value)
            )
            return self.reference(value) if is_namespace else None
        if kind in (_core.Step, _core.Guard):
            return Call(reading.native, kind.__name__, value.kind, value.arguments)
        if _is_our_own(value):
            return None
        if made := next(filter(None, (special(self, value) for special in self._specials)), None):
            return made
        is_known = id(value) in self.locations.by_address
        if kind is weakref.ref:
            return Call(reading.reference, self.reference(value()))
        if kind in _METHODS and not names.name_of(value):
            return Call(reading.attribute, value.__self__, value.__name__)
        if kind is types.FunctionType and not is_known and _is_made_by_the_compiler(value):
            return self.function(value)
        return None if _is_copied(value, is_known) else self.reference(value)

    def reference(self, value: Any) -> Call:
        """A call that finds this object's counterpart in the loading process, and checks its description."""
        return self._once(("reference", id(value)), value, self._bound)  # type: ignore[no-any-return]

    def _bound(self, value: Any) -> Call:
        title = descriptions.title(value)
        if (location := self.locations.find(value)) is None:
            raise NotSaveable(f"it relies on {title}, which a new process could not find")
        if location in (self.locations.globals, self.locations.code):
            return self._way(location)
        expected = digest(descriptions.describe(value))
        bound = Call(reading.bind, READER, self._way(location), expected, self.source(location), title)
        self.bound[id(value)] = value
        # A trace may pin an object at one source, and read it through another.
        is_a_value = _core.is_constant(value) and not isinstance(value, type)
        for other in () if is_a_value else self.locations.other_ways.get(id(value), ()):
            self._ties.append(Call(reading.tie, bound, self._way(other), self.source(other), title))
        return bound

    def address(self, address: int) -> Call:
        if (location := self.locations.by_address.get(address)) is None:
            raise NotSaveable("it relies on the identity of an object that a new process could not find")

        def make(value: object) -> Call:
            return Call(reading.address, READER, self.reference(value), self.source(location))

        return self._once(("address", address), location.value, make)  # type: ignore[no-any-return]

    def source(self, location: Location) -> str:
        if location.position is None:
            return ".".join(map(str, location.name[1:])) if location.name else "the function"
        text = self._spell(location.position).removesuffix(".__code__")
        return f"type({text})" if location.step and location.step.kind == "type" else text

    def _way(self, location: Location) -> Call:
        return self._once(location, location, self._new_way)  # type: ignore[no-any-return]

    def _new_way(self, location: Location) -> Call:
        if location.name:
            return Call(reading.named, *location.name)
        if location.step is None:
            field = "f_code" if location is self.locations.code else "f_globals"
            return Call(reading.of_frame, READER, field)
        if location.parent is None:
            return Call(reading.variable, READER, location.step)
        return Call(reading.follow, self._way(location.parent), location.step)

    def function(self, function: types.FunctionType, **replaced: object) -> Call:
        """A copy of a closure of PyTorch's or of ours, or of a guard that was made from text."""
        code, scope = function.__code__, function.__globals__
        written: object = code
        if module := scope.get("__name__"):
            name = module, code.co_qualname, code.co_firstlineno
            written = Call(names.nested_code, *name) if _is_nested_code(code, name) else code
        else:
            used = {name for it in (code, *nested_codes(code)) for name in it.co_names}
            scope = {name: it for name, it in scope.items() if name in used}
        cells = closures.variables(function) | replaced
        return Call(reading.function, written, scope, cells, function.__defaults__, function.__kwdefaults__)


class _Verbatim:
    """Text that is written as it is, whatever else has the same letters."""

    def __init__(self, text: str) -> None:
        self._pieces = text[:1], text[1:]

    def __reduce__(self) -> tuple[Any, ...]:
        return _joined, self._pieces


def _joined(*pieces: str) -> str:
    return "".join(pieces)


def _sliced(text: str, start: int, stop: int) -> str:
    return text[start:stop]


def _is_nested_code(code: types.CodeType, name: tuple[str, str, int]) -> bool:
    try:
        return names.nested_code(*name) is code
    except AttributeError:
        return False


def _is_our_own(value: Any) -> bool:
    """Whether this is a function or class of ours. Pickle may name those, since our version is in the key."""
    if type(value) is types.FunctionType:
        module = value.__globals__.get("__name__")
    else:
        module = value.__module__ if issubclass(type(value), type) else None
    return _package(module) == "tripguard" and "<" not in value.__qualname__


def _is_made_by_the_compiler(function: types.FunctionType) -> bool:
    if (module := function.__globals__.get("__name__")) is None:
        return function.__code__.co_filename == "<string>"
    return _package(module) in ("torch", "tripguard") and not names.name_of(function)


def _is_copied(value: Any, is_known: bool) -> bool:
    """Whether a copy will do as well as the object itself."""
    kind: Any = type(value)
    if issubclass(kind, type | enum.Enum | torch.Tensor | types.CodeType | types.BuiltinFunctionType):
        return False
    if kind in _COPIED or _package(kind.__module__) == "tripguard":
        return not is_known
    return _core.is_constant(value) or (kind.__eq__ is not object.__eq__ and not (is_known and kind.__hash__))
