"""Reads a saved entry. Its pickles call the functions here, which bind it to this process's objects."""

import io
import itertools
import pickle
import types
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch._dynamo.utils import CleanupHook

from tripguard import _core
from tripguard._dynamo import names
from tripguard._dynamo.saving import descriptions, locations, texts
from tripguard._dynamo.saving.errors import NotSaveable, Rejected
from tripguard._dynamo.untraced.steps import added_globals
from tripguard._engine import steps
from tripguard._engine.kinds import StepKind
from tripguard._objects.fingerprints import digest

_serials = itertools.count()


class Reader:
    """Reads the parts of one entry, in the order in which they were written.

    Args:
        salt: Of the entry's hashes.
        spell: Gives the source that these steps make, in the user's names.
    """

    def __init__(
        self,
        frame: Any,
        backend: object,
        parts: Mapping[str, bytes],
        salt: bytes,
        spell: Callable[[list[_core.Step]], str],
    ) -> None:
        self.frame, self.backend, self.parts, self.salt, self.spell = frame, backend, parts, salt, spell
        self.texts: list[texts.Text] = []
        """The texts of which the entry has only hashes, as the live objects have them."""
        self.calls: Any = None
        """The `constant_results.Calls` for this entry."""
        self.bound: dict[int, Any] = {}
        self.by_address: dict[int, tuple[Any, str]] = {}
        """The objects that guards know only by address, each with its title."""
        self.cleanups: list[Callable[[], object]] = []
        """Each removes one of the globals that have been added."""
        self._start()

    def _start(self) -> None:
        self._stream = io.BytesIO()
        self._unpickler: Any = _Unpickler(self._stream)
        self._unpickler.reader = weakref.proxy(self)

    def read(self, part: bytes) -> Any:
        self._stream.__init__(part)  # type: ignore[misc]
        found = self._unpickler.load()
        while self._stream.tell() < len(part):  # calls of `tie`
            self._unpickler.load()
        return found

    def read_apart(self, data: bytes, salt: bytes) -> Any:
        """Read what a `Writer.apart` has written."""
        outer = self._stream, self._unpickler, self.salt, self.bound
        self.salt, self.bound = salt, {}
        self._start()
        try:
            return self.read(data)
        finally:
            self._stream, self._unpickler, self.salt, self.bound = outer

    def blob(self, name: str) -> bytes:
        """Raises DamagedError, which makes the entry a miss."""
        return self.parts[name]

    def __enter__(self) -> "Reader":
        return self

    def __exit__(self, *_: object) -> None:
        """Remove the globals that no entry has taken over."""
        while self.cleanups:
            self.cleanups.pop()()


class _Unpickler(pickle.Unpickler):
    reader: Reader

    def persistent_load(self, made: Any) -> Any:
        """The pickle's call has already made the object. But None is the reader, and a number is a text."""
        return self.reader if made is None else self.reader.texts[made] if type(made) is int else made[0]


class _Missing:
    """The result of looking for an object that this process does not have."""


class Way(NamedTuple):
    """An object, and how it was found. Without a step, it was found by its name."""

    value: Any
    parent: "Way | None" = None
    step: _core.Step | None = None

    def spelled(self, reader: Reader) -> str:
        way = self
        taken: list[_core.Step] = []
        while way.parent and way.step:
            taken.insert(0, _by_key(way.parent.value, way.step))
            way = way.parent
        if way.value is _Missing and way.step is None:
            return "what its name leads to"
        text = reader.spell([way.step or steps.Constant(way.value).native(), *taken])
        return text.removesuffix(".__code__") or "globals()"


def _by_key(table: Any, step: _core.Step) -> _core.Step:
    """Turn a step to a dict's n-th value into a step by key, as users write it: `layers[3]`."""
    if isinstance(kind := StepKind.of(step), steps.DictValueAt) and issubclass(type(table), dict):
        key = next(itertools.islice(dict.keys(table), kind.index, None), None)
        if type(key) in (str, int):
            return steps.DictItem(key).native()
    return step


def of_frame(reader: Reader, field: str) -> Way:
    return Way(getattr(reader.frame, field))


def variable(reader: Reader, step: _core.Step) -> Way:
    try:
        return Way(locations.from_variables(reader.frame.f_locals, step), None, step)
    except LookupError:
        return Way(_Missing, None, step)


def follow(parent: Way, step: _core.Step) -> Way:
    try:
        return Way(_Missing if parent.value is _Missing else step(parent.value), parent, step)
    except LookupError:
        return Way(_Missing, parent, step)


def named(may_import: bool, function: Callable[..., object], *arguments: object) -> Way:
    try:
        return Way(function(*arguments) if may_import else names.find(function, *arguments))
    except Exception:  # an import may raise anything
        return Way(_Missing)


def recover(reader: Reader, way: Way, are_keys: bool, hashes: list[bytes]) -> None:
    """Take the texts that have these hashes from the live object."""
    present = (texts.among_keys if are_keys else texts.inside)(way.value)
    by_hash = {texts.hashed(reader.salt, it): it for it in present}
    if not all(it in by_hash for it in hashes):
        change = (
            "is absent" if way.value is _Missing else "lacks a key that it had" if are_keys else "has changed"
        )
        raise Rejected(f"{way.spelled(reader)} {change}")
    reader.texts += map(by_hash.__getitem__, hashes)


def require(reader: Reader, way: Way, describe: Callable[[Any], str], expected: str, title: str) -> None:
    """Raise Rejected unless the object has the description that the saved one had."""
    try:
        if way.value is not _Missing and digest(reader.salt, describe(way.value)) == expected:
            return
    except NotSaveable:
        pass
    now = "absent" if way.value is _Missing else descriptions.title(way.value)
    raise Rejected(f"{way.spelled(reader)}: {title} {'has changed' if now == title else f'-> {now}'}")


def bind(reader: Reader, way: Way, describe: Callable[[Any], str], expected: str, title: str) -> Any:
    """Accept the object in place of the saved one."""
    require(reader, way, describe, expected, title)
    if id(value := way.value) in reader.bound and not _core.is_constant(value):
        raise Rejected(f"{way.spelled(reader)}: {title} is now one object with another that the code uses")
    reader.bound[id(value)] = value
    return value


def tie(reader: Reader, value: object, way: Way, title: str) -> None:
    if way.value is not value:
        raise Rejected(
            f"{way.spelled(reader)} is no longer {title}, which the code also reaches in another way"
        )


def address(reader: Reader, value: object, title: str) -> int:
    reader.by_address[id(value)] = value, title
    return id(value)


def add_global(reader: Reader, name: str, value: object) -> str:
    """Add one of Dynamo's generated globals, and return its new name: the saved one may be taken."""
    scope = reader.frame.f_globals
    if name.startswith("__import_") and scope.setdefault(name, value) is value:
        added_globals.add(name)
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
