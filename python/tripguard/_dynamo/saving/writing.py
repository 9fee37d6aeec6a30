"""Pickles the parts of an entry, with a call to `reading` in place of each object of this process's."""

import enum
import functools
import io
import pickle
import re
import types
import weakref
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from tripguard import _core
from tripguard._dynamo import names
from tripguard._dynamo.hooks import closures
from tripguard._dynamo.saving import descriptions, reading
from tripguard._dynamo.saving.archives import Blob
from tripguard._dynamo.saving.errors import NotSaveable
from tripguard._dynamo.saving.locations import Location, Locations, unfindable
from tripguard._dynamo.saving.texts import Texts, hashed
from tripguard._objects import owners
from tripguard._objects.bytecode import nested_codes
from tripguard._objects.fingerprints import digest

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


class _Verbatim:
    """Text that is written as it is, whatever else has the same letters."""

    def __init__(self, text: str) -> None:
        self._letters = list(map(ord, text))

    def __reduce__(self) -> tuple[Any, ...]:
        return _text_of, (self._letters,)


def _text_of(letters: list[int]) -> str:
    return "".join(map(chr, letters))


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
        wrapped: The addresses of the objects that Dynamo has taken as values.
        specials: Each knows how to write some kinds of object, and gives None for the others.
    """

    def __init__(
        self,
        locations: Locations,
        generated: Mapping[str, object],
        texts: Texts,
        salt: bytes,
        addresses: set[int],
        wrapped: Container[int],
        specials: list[Special],
    ) -> None:
        self._stream = io.BytesIO()
        super().__init__(self._stream, pickle.HIGHEST_PROTOCOL)
        self.locations, self.texts, self.salt = locations, texts, salt
        self._generated, self._addresses, self._wrapped, self._specials = (
            generated,
            addresses,
            wrapped,
            specials,
        )
        self.bound: dict[int, Any] = {}
        """The objects written by reference, by address. `Reader.bound` will have their counterparts."""
        self.blobs: dict[str, bytes] = {}
        self.guards_code = True
        """False for a failed attempt, whose guards only decide whether to trace again."""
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
        return self._stream.getvalue()

    def apart(self, salt: bytes) -> "Writer":
        """A writer for a blob of this entry's, which shares no object with the entry's other parts."""
        known = self._generated, self.texts, salt, self._addresses, self._wrapped, self._specials
        (other := Writer(self.locations, *known)).blobs = self.blobs
        return other

    def blob(self, data: bytes) -> str:
        """Store this once for all entries that have it. `Reader.blob` takes the name, which is its digest."""
        name = (blob := Blob(data)).name
        self.blobs[name] = blob
        return name

    def write_texts(self) -> bytes:
        """The first part. In all later ones, a number stands for each of its texts."""
        written = self.write(None)
        for location, are_keys, found in self.texts.sources:
            hashes = [hashed(self.salt, it) for it in found]
            written += self.write(Call(reading.recover, READER, self.way(location), are_keys, hashes))
            for text in found:
                self.texts.numbers[text] = len(self.texts.numbers)
        return written

    def persistent_id(self, value: Any) -> Any:
        """See `reading._Unpickler.persistent_load`."""
        kind = type(value)
        if kind is Call or value is None or kind in (bool, float, tuple, list, set, frozenset):
            return None
        if value is READER:
            return Call(_nothing)
        if (kind is str or kind is bytes) and value in self.texts.numbers:
            return self.texts.numbers[value]
        made = self._replacement(value)
        return made and (made,)

    def _replacement(self, value: Any) -> Any:
        kind = type(value)
        if kind is Blob:
            return Call(reading.Reader.blob, READER, self.blob(value))
        if kind is bytearray and bytes(value) in self.texts.numbers:
            return Call(bytearray, bytes(value))
        if kind is int:
            is_known = value >= _SMALLEST_ADDRESS and value in self.locations.by_address
            return self.address(value) if is_known or value in self._addresses else None
        if kind is str and value in self._generated:
            return self._once((kind, value), value, self._global)
        if kind is str and any(str(it) in value or f"{it:x}" in value for it in self._addresses):
            raise NotSaveable("it turns an id() or a hash() into text, which differs in each process")
        if kind is str and _PRINTED_ADDRESS.search(value):
            raise NotSaveable(
                "it turns an object into text that has its address, which differs in each process"
            )
        if kind is str or kind is bytes:
            return self._once((kind, value), value, self._computed) if value in self.texts.recipes else None
        return self._once(id(value), value, self._object)

    def _once(self, key: object, value: Any, make: Callable[[Any], Call | None]) -> Any:
        """Cache `make(value)`, so that the reader makes one object. Holding the value keeps its id in use."""
        if key not in self._calls:
            self._calls[key] = make(value), value
        return self._calls[key][0]

    def _computed(self, text: str | bytes) -> Call:
        function, *arguments = self.texts.recipes[text]
        if any(self.texts.is_hidden(it) and it not in self.texts.numbers for it in arguments):
            raise NotSaveable("it computes a key from a text that only that key leads to")
        return Call(function, *arguments)

    def _global(self, name: str) -> Call:
        value = self._generated[name]
        held = self.reference(value) if type(value) in (dict, list, set) else value
        return Call(reading.add_global, READER, _Verbatim(name), held)

    def _object(self, value: Any) -> Call | None:
        """The call that finds or remakes an object on loading, or None to have pickle copy it."""
        kind = type(value)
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
        if (location := self.locations.find(value)) is None:
            raise unfindable(value)
        if location in (self.locations.globals, self.locations.code):
            return Call(reading.attribute, self.way(location), "value")
        # Tripguard's own rules hold objects too, and guard all that they have seen read of those.
        is_only_held = id(value) in self.locations.held and id(value) not in self._wrapped
        try:
            check = self.check(location, descriptions.outline if is_only_held else descriptions.describe)
        except NotSaveable:
            if self.guards_code:
                raise
            check = self.check(location, descriptions.outline)
        bound = Call(reading.bind, *check)
        self.bound[id(value)] = value
        # A trace may pin an object at one source, and read it through another.
        is_a_value = _core.is_constant(value) and not isinstance(value, type)
        for other in () if is_a_value else self.locations.other_ways.get(id(value), ()):
            self._ties.append(Call(reading.tie, READER, bound, self.way(other), descriptions.title(value)))
        return bound

    def check(self, location: Location, describe: Callable[[Any], str]) -> tuple[object, ...]:
        """The arguments with which `reading.require` compares this description."""
        try:
            expected = digest(self.salt, describe(location.value))
        except NotSaveable as error:
            reason = f"{error}, through {self.locations.words(location)}"
            raise NotSaveable(reason, error.remedy, self.locations.stack(location)) from error
        return READER, self.way(location), describe, expected, descriptions.title(location.value)

    def address(self, address: int) -> Call:
        if (location := self.locations.by_address.get(address)) is None:
            raise NotSaveable("it relies on the identity of an object that a new process could not find")

        def make(value: object) -> Call:
            return Call(reading.address, READER, self.reference(value), descriptions.title(value))

        return self._once(("address", address), location.value, make)  # type: ignore[no-any-return]

    def way(self, location: Location) -> Call:
        """A call that gives a `reading.Way`."""
        return self._once(location, location, self._new_way)  # type: ignore[no-any-return]

    def _new_way(self, location: Location) -> Call:
        if location.name:
            # Importing the user's code could change the program's state. A trace imports PyTorch's too.
            function, *arguments = location.name
            return Call(reading.named, not owners.is_users(arguments[0]), function, *arguments)
        if location.step is None:
            field = "f_code" if location is self.locations.code else "f_globals"
            return Call(reading.of_frame, READER, field)
        if location.parent is None:
            return Call(reading.variable, READER, location.step)
        return Call(reading.follow, self.way(location.parent), location.step)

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
