"""Reads a saved entry. Its pickles call the functions here, which bind it to this process's objects."""

import io
import itertools
import pickle
import types
import weakref
from collections.abc import Callable
from typing import Any

from torch._dynamo.utils import CleanupHook

from tripguard import _core
from tripguard._dynamo.saving import descriptions, locations
from tripguard._dynamo.saving.errors import NotSaveable, Rejected
from tripguard._objects.fingerprints import digest

_serials = itertools.count()


class Reader:
    """Reads the parts of one entry, in the order in which they were written."""

    def __init__(self, frame: Any, backend: object) -> None:
        self.frame = frame
        self.backend = backend
        self.parts: dict[str, bytes] = {}
        self.bound: dict[int, Any] = {}
        self.by_address: dict[int, tuple[Any, str]] = {}
        """The objects that guards know only by address, each with its source."""
        self.cleanups: list[Callable[[], object]] = []
        """Each removes one of the globals that have been added."""
        self._stream = io.BytesIO()
        self._unpickler: Any = _Unpickler(self._stream)
        self._unpickler.reader = weakref.proxy(self)

    def read(self, part: bytes) -> Any:
        self._stream.__init__(part)  # type: ignore[misc]
        found = self._unpickler.load()
        while self._stream.tell() < len(part):  # calls of `tie`
            self._unpickler.load()
        return found

    def undo(self) -> None:
        while self.cleanups:
            self.cleanups.pop()()


class _Unpickler(pickle.Unpickler):
    reader: Reader

    def persistent_load(self, made: Any) -> Any:
        """Return the "id" itself: the pickle's call has already made the object. None means the reader."""
        return self.reader if made is None else made


class _Missing:
    """The result of looking for an object that this process does not have."""


def of_frame(reader: Reader, field: str) -> Any:
    return getattr(reader.frame, field)


def variable(reader: Reader, step: _core.Step) -> Any:
    try:
        return locations.from_variables(reader.frame.f_locals, step)
    except LookupError:
        return _Missing


def follow(parent: Any, step: _core.Step) -> Any:
    try:
        return parent if parent is _Missing else step(parent)
    except LookupError:
        return _Missing


def named(function: Callable[..., object], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except Exception:  # an import may raise anything
        return _Missing


def bind(reader: Reader, value: Any, expected: str, source: str, title: str) -> Any:
    """Accept `value` in place of the saved object, or raise Rejected if it has another description."""
    if value is _Missing:
        raise Rejected(f"{source}: {title} -> absent")
    try:
        fits = digest(descriptions.describe(value)) == expected
    except NotSaveable:
        fits = False
    if not fits:
        now = descriptions.title(value)
        raise Rejected(f"{source}: {title} has changed" if now == title else f"{source}: {title} -> {now}")
    if id(value) in reader.bound and not _core.is_constant(value):
        raise Rejected(f"{source}: {title} is now one object with another that the code uses")
    reader.bound[id(value)] = value
    return value


def tie(value: object, found: object, source: str, title: str) -> None:
    if found is not value:
        raise Rejected(f"{source} is no longer {title}, which the code also reaches in another way")


def address(reader: Reader, value: object, source: str) -> int:
    reader.by_address[id(value)] = value, source
    return id(value)


def add_global(reader: Reader, name: str, value: object) -> str:
    """Add one of Dynamo's generated globals, and return its new name: the saved one may be taken."""
    scope = reader.frame.f_globals
    if name.startswith("__import_") and scope.setdefault(name, value) is value:
        return name  # Dynamo shares these among entries, and never removes one
    name = f"{name}_saved{next(_serials)}"
    reader.cleanups.append(CleanupHook.create(scope, name, value))
    return name


def native(family: str, kind: str, arguments: tuple[object, ...]) -> Any:
    return getattr(_core, family)(kind, *arguments)


def attribute(owner: object, name: str) -> Any:
    return getattr(owner, name)


def reference(value: object) -> Any:
    return weakref.ref(value)


def function(
    code: types.CodeType, scope: dict[str, Any], cells: dict[str, Any], defaults: Any, keywords: Any
) -> Any:
    closure = [types.CellType(cells[it]) if it in cells else types.CellType() for it in code.co_freevars]
    made = types.FunctionType(code, scope, None, defaults, tuple(closure))
    made.__kwdefaults__ = keywords
    return made
