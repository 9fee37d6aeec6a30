"""Turns the engine's failures into changes: a path, with its old and its new value."""

import reprlib
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, final

from tripguard import _core
from tripguard._engine.builder import Built
from tripguard._library import pytorch

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 120
_BRIEF.maxtuple = _BRIEF.maxlist = 12


class Described(str):
    """Stands for a value that was not kept."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"<{self!s}>"


ABSENT = Described("absent")
PRESENT = Described("present")


def describe(value: object) -> object:
    """The value if it is a constant, and else a description. Runs none of the value's code."""
    kind = type(value)
    if _core.is_constant(value) or kind is Described:
        return value
    if kind in (types.FunctionType, types.BuiltinFunctionType) or issubclass(kind, type):
        noun = "class" if issubclass(kind, type) else "function"
        return Described(f"{noun} {value.__qualname__} at {id(value):#x}")  # type: ignore[attr-defined]
    return Described(f"{kind.__qualname__} at {id(value):#x}")


def _show(value: object) -> str:
    # The repr of a module runs to pages, and that of a tensor waits for its device.
    if pytorch.is_tensor(value):
        found = dict(pytorch.required().metadata(value))
        return f"<{describe(value)!s}: {found['dtype']} {found['shape']}>"
    plain = isinstance(value, type) or not (pytorch.is_module(value) or pytorch.is_array(value))
    return _BRIEF.repr(value if plain else describe(value))


@final
class Difference(NamedTuple):
    """One difference. A value that is absent, or was not kept alive, is a string that describes it."""

    path: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"{self.path or '<root>'}: {_show(self.old)} -> {_show(self.new)}"


def weakly(value: object, callback: Callable[[Any], object] | None = None) -> "weakref.ref[Any] | None":
    """None where there can be no weak reference, or where one would stop `swap_tensors` or `resize`."""
    if type(value).__weakrefoffset__ == 0 or pytorch.is_tensor(value) or pytorch.is_array(value):
        return None
    return weakref.ref(value, callback)


class Former:
    """An object that a change can name, without being kept alive for that."""

    __slots__ = ("_description", "_reference")

    def __init__(self, value: object) -> None:
        self._description = describe(value)
        self._reference = None if self._description is value else weakly(value)

    def recall(self) -> object:
        alive = None if self._reference is None else self._reference()
        return self._description if alive is None else alive


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class Note(NamedTuple):
    """Explains a guard: `differ(path, old, *values)` gives the changes, of which there may be none."""

    path: str
    old: Any
    differ: Callable[..., Iterable[Difference]] | None = None
    # The value is another one altogether, so what fails below it is no news.
    covers: bool = False

    def changes(self, *values: object) -> Iterable[Difference]:
        old = self.old.recall() if type(self.old) is Former else self.old
        if self.differ is not None and values:
            return self.differ(self.path, old, *values)
        return [Difference(self.path, old, values[0] if values else ABSENT)]


def explain(built: Built[Note], subjects: Mapping[int, Note], locals: dict[str, Any]) -> list[Difference]:
    """Empty only if each guard holds. `subjects` has, by position, the note for a value that is gone."""
    found: list[Difference] = []
    unexplained: list[Difference] = []
    covered = range(0)
    for of, position, index, values in built.tree.failures(locals, True):
        if of == "relation":
            found += built.relation_notes[index].changes(*values)
        elif position in covered:
            continue
        elif of == "step":
            found += subjects[position].changes()
        else:
            note, value = built.note(position, index), values[0] if values else None
            found += note.changes(value)
            unexplained.append(Difference(note.path, Described("other contents"), value))
            if note.covers:
                covered = range(position, position + built.tree.path(position)[-1][1].size)
    return found or unexplained


def distinct(changes: Iterable[Difference]) -> list[Difference]:
    """The first change for each path."""
    by_path: dict[str, Difference] = {}
    for change in changes:
        by_path.setdefault(change.path, change)
    return list(by_path.values())


def is_same(value: object, constant: object) -> bool:
    return _core.is_constant(value) and _core.Guard("exact", constant)(value)


def of_fields(read: Callable[[Any], Iterable[tuple[str, object]]]) -> Callable[..., Iterable[Difference]]:
    """For a note whose `old` is what `read` gave: names, each with a constant."""

    def differ(path: str, old: Iterable[tuple[str, object]], value: object) -> Iterator[Difference]:
        try:
            now = dict(read(value))
        except Exception:
            yield Difference(path, Described(", ".join(f"{name}={it}" for name, it in old)), value)
            return
        for name, before in old:
            if not is_same(now.get(name, ABSENT), before):
                yield Difference(join(path, name), before, now.get(name, ABSENT))

    return differ
