"""Keeps what untraced code has read beside the graph in AOTAutograd's cache, and checks it before a hit.

On a hit the backend traces nothing, so a backward rule does not run. The saved facts say whether it would
read the same now. If so, they become this entry's facts too.
"""

import base64
import enum
import io
import pickle
import types
from collections.abc import Iterable
from typing import Any

from tripguard import _core
from tripguard._dynamo import names
from tripguard._dynamo.untraced import steps
from tripguard._dynamo.untraced.accesses import Accesses
from tripguard._dynamo.untraced.facts import Fact, Path
from tripguard._objects import fingerprints
from tripguard._objects.lookups import ABSENT

# `Tensor.shape.__get__` is made anew each time, and `__torch_function__` looks it up in a table.
_PICKLED_BY_PARTS = (tuple, list, types.MethodWrapperType)


class OfThisProcess(Exception):
    """No other process could check a fact."""


class _Pickler(pickle.Pickler):
    """For keys. Classes, functions and operators go by name."""

    def persistent_id(self, value: object) -> object:
        if _core.is_constant(value) or type(value) in _PICKLED_BY_PARTS:
            return None
        if type(value) is types.GetSetDescriptorType:
            owner = value.__objclass__
            return names.member.__name__, owner.__module__, f"{owner.__qualname__}.{value.__name__}"
        if isinstance(value, enum.Enum):
            return names.member.__name__, type(value).__module__, f"{type(value).__qualname__}.{value.name}"
        if (name := names.name_of(value)) is None:
            raise OfThisProcess
        return name[0].__name__, *name[1:]


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: Any) -> object:
        return names.find(getattr(names, name[0]), *name[1:])


def _is_secret(key: object, seen: Accesses) -> bool:
    """Text that the program has computed might be."""
    if type(key) is tuple:
        return any(_is_secret(it, seen) for it in key)
    return type(key) in (str, bytes) and key not in seen.texts


def _row(fact: Fact, numbers: dict[Path, int], seen: Accesses) -> tuple[object, ...]:
    path, expected = fact.path, fact.fingerprint()
    if expected is None:
        raise OfThisProcess
    way: tuple[object, ...] = ("name", path.name) if path.name else ("object", path.value)
    if path.parent and (path.step in ("attribute", "lookup") or not _is_secret(path.key, seen)):
        way = numbers[path.parent], path.step, path.key
    elif path.parent and path.step == "key" and path.value is not ABSENT:
        way = numbers[path.parent], "hashed key", fingerprints.digest(path.key)
    elif path.parent:
        raise OfThisProcess
    return way, path.is_held, fact.claim, numbers.get(fact.other), expected, fact.was_empty  # type: ignore[arg-type]


def written(facts: Iterable[Fact], seen: Accesses, extra: object) -> str:
    """Raises OfThisProcess."""
    numbers: dict[Path, int] = {}
    rows = []
    for fact in facts:
        rows.append(_row(fact, numbers, seen))
        numbers[fact.path] = len(numbers)
    _Pickler(stream := io.BytesIO()).dump((rows, extra))
    return base64.b64encode(stream.getvalue()).decode()


def _followed(way: Any, is_held: bool, paths: list[Path | None], seen: Accesses) -> Path | None:
    if way[0] in ("name", "object"):
        return Path(way[1] if way[0] == "object" else seen.named[way[1]], is_held=is_held)
    if (parent := paths[way[0]]) is None:
        return None
    step, key = way[1:]
    if step == "hashed key":
        keys = (it for it in parent.value if type(it) in (str, bytes, tuple))
        step, key = "key", next(it for it in keys if fingerprints.digest(it) == way[2])
    return Path(steps.take(step, key, parent.value), parent, step, key, is_held=is_held)


def checked(text: str, seen: Accesses) -> tuple[list[Fact], Any] | None:
    """The facts, about this process's objects, and the `extra` that was written. None if one is not true."""
    paths: list[Path | None] = []
    facts = []
    try:
        rows, extra = _Unpickler(io.BytesIO(base64.b64decode(text))).load()
        for way, is_held, claim, other, expected, was_empty in rows:
            path = _followed(way, is_held, paths, seen)
            if path and was_empty and steps.is_empty(path.value):
                path = None  # the code would fill it in as it did then
            paths.append(path)
            if path is None:
                continue
            facts.append(fact := Fact(path, claim, None if other is None else paths[other]))
            if fact.fingerprint() != expected or (claim == "alias" and path.value is not paths[other].value):
                return None
    except Exception:  # something that the facts name is missing, or is of another kind
        return None
    return facts, extra
