"""Keeps the program's text out of saved entries. Any text may be a secret, so none is told from another.

A guard on a text, or on a key, restates what its object holds. So the entry keeps a salted hash, and loading
takes the text from the live object. Only the names and literals of the code itself are kept as they are.
"""

import ast
import builtins
import contextlib
import functools
import hashlib
import io
import os
import pickle
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import SourceFileLoader
from typing import Any, NamedTuple

import torch
from torch._dynamo.source import NNModuleSource
from torch._guards import Source as DynamoSource

from tripguard import _core
from tripguard._dynamo.hooks import closures
from tripguard._dynamo.saving.errors import NotSaveable
from tripguard._dynamo.saving.locations import Location, Locations
from tripguard._dynamo.untraced import outside
from tripguard._engine import guards, steps
from tripguard._engine.kinds import GuardKind, Kind, StepKind
from tripguard._objects.lookups import instance_dict

Text = str | bytes
Pieces = tuple[str | int, ...]
"""A source or a condition as Dynamo prints it. A number stands for the `repr` of that text of the entry's."""

_CONTAINERS = (tuple, list, set, frozenset, dict, slice, functools.partial)
_STRING_LITERAL = re.compile(r"""((?:\bb)?(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"))""")
_ASK_ABOUT_A_FILE: tuple[object, ...] = (
    outside.file_contents,
    outside.folder_contents,
    outside.module_origin,
)
_ASK_ABOUT_A_FILE += (os.stat, os.lstat, os.access, os.readlink)
_TABLES_OF_A_MODULE = ("_modules", "_parameters", "_buffers")  # `Module.__getattr__` looks in these
_BY_KEY = (steps.Item, steps.Apply, steps.Combine, guards.DictHas, guards.SetHas, guards.MappingKeys)
_BY_VALUE = (guards.Equals, guards.DictKeys, guards.Members, guards.MembersInOrder)


def hashed(salt: bytes, text: Text) -> bytes:
    data = text if isinstance(text, bytes) else text.encode(errors="surrogatepass")
    return hashlib.blake2b(data, digest_size=16, salt=salt, person=type(text).__name__.encode()).digest()


class _Collector(pickle.Pickler):
    """Meets each text that pickle would write for a value, if objects with an identity went by reference."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        self.found: dict[Text, None] = {}

    def persistent_id(self, value: Any) -> int | None:
        kind: Any = type(value)
        if kind in (str, bytes, bytearray):
            self.found[bytes(value) if kind is bytearray else value] = None
        elif kind in _CONTAINERS or (kind.__eq__ is not object.__eq__ and not _has_no_text(value)):
            return None
        return 0


def _has_no_text(value: object) -> bool:
    kinds = (type, types.CodeType, types.MethodType, types.BuiltinFunctionType, types.MethodWrapperType)
    return isinstance(value, kinds) or hasattr(type(value), "__torch_function__") or _core.is_constant(value)


def inside(value: object) -> Iterable[Text]:
    if type(value) in (str, bytes):
        return [value]  # type: ignore[list-item]
    collector = _Collector()
    with contextlib.suppress(Exception):  # the entry's own pickle will fail on it too
        collector.dump(dict(dict.items(value)) if isinstance(value, dict) else value)
    return collector.found


def among_keys(value: Any) -> Iterable[Text]:
    kind = type(value)
    base: Any = next(
        (it for it in (dict, set, frozenset, types.MappingProxyType) if issubclass(kind, it)), None
    )
    return inside(list(base.__iter__(value)) if base else [])


def keys_in(sources: Iterable[Any], value_of: Callable[[Any], object]) -> set[Text]:
    """The texts that these sources of Dynamo's spell out as keys, other than the names of attributes."""
    found: set[Text] = set()
    for source in sources:
        while (base := getattr(source, "base", None)) is not None:
            is_a_key = hasattr(source, "index") and not isinstance(source.index, DynamoSource)
            if is_a_key and (keys := inside(source.index)) and not _is_a_table_of_attributes(base, value_of):
                found.update(keys)
            source = base
    return found


def _is_a_table_of_attributes(source: Any, value_of: Callable[[Any], object]) -> bool:
    while isinstance(source, NNModuleSource):  # it only marks its base
        source = source.base
    if not hasattr(source, "member"):
        return False
    owner, table = value_of(source.base), value_of(source)
    names = _TABLES_OF_A_MODULE if issubclass(type(owner), torch.nn.Module) else ()
    attributes = instance_dict(owner)
    return table is attributes or any(table is attributes.get(it) for it in names)


class Source(NamedTuple):
    """Texts that guards require of the value at one location."""

    location: Location
    are_keys: bool
    texts: list[Text]


def _literals(code: types.CodeType) -> Iterator[Any]:
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from (*constant.co_names, *_literals(constant))
        else:
            yield from inside(constant) if type(constant) in (str, bytes, tuple, frozenset) else ()


@functools.cache
def _of_the_compiler() -> set[Text]:
    """The literals of Dynamo and of Tripguard's rules, which look up keys of their own."""
    packages = ("torch._dynamo.", "tripguard._dynamo.")
    modules = [it for name, it in list(sys.modules.items()) if name.startswith(packages)]
    codes = (SourceFileLoader(it.__name__, str(it.__file__)).get_code(it.__name__) for it in modules)
    return {it for code in codes if code for it in _literals(code)}


def _cut(text: Text, start: int, length: int) -> str:
    return os.fsdecode(text)[start : start + length]


def _join(*parts: Text) -> str:
    return "".join(map(os.fsdecode, parts))


def _encoded(text: str) -> bytes:
    return os.fsencode(text)


def _are_globals(value: dict[Any, Any]) -> bool:
    is_of_a_module = instance_dict(sys.modules.get(str(value.get("__name__")))) is value
    return is_of_a_module or any(value.get("__builtins__") is it for it in (builtins, vars(builtins)))


def _holds_names(location: Location) -> bool:
    """Whether this dict is where an object or a module keeps its attributes, or Python its modules."""
    step, parent = location.step and StepKind.of(location.step), location.parent
    value = location.value
    is_a_namespace = value is sys.modules or (type(value) is dict and _are_globals(value))
    return (
        is_a_namespace
        or isinstance(step, steps.InstanceDict)
        or bool(parent and instance_dict(parent.value) is location.value)
    )


class Texts:
    """Sorts the texts in a tree's guards. Raises NotSaveable for one that could only be kept as it is.

    Args:
        codes: The code that was traced.
        names: Further texts that are names, such as those of environment variables.
        filled_in: The keys and values that untraced code has stored on first use. A new process lacks them.
    """

    def __init__(
        self,
        locations: Locations,
        codes: Iterable[types.CodeType],
        names: Iterable[Text],
        filled_in: list[object],
    ) -> None:
        self.sources: list[Source] = []
        """The way to each needs only the texts of those before it."""
        self.numbers: dict[Text, int] = {}
        """Of the texts that have been written so far, each as a hash."""
        self.recipes: dict[Text, tuple[Any, ...]] = {}
        """For a computed text: a function that makes it from other texts, and its arguments."""
        self._locations = locations
        self._names: set[Text] = set(names)
        self._spelled_out: set[Text] = set()
        for code in codes:
            self._names.update(code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars)
            self._spelled_out.update(_literals(code))
        self._names.update(self._spelled_out.intersection(inside(filled_in)))
        self._hidden: set[Text] = set()
        self._in_the_code = self._names | self._spelled_out
        lacking: dict[Text, Location] = {}
        for node, location in locations.at_nodes.items():  # each comes after those on the way to it
            kinds = [*map(GuardKind.of, node.guards), *(StepKind.of(step) for step, _ in node.edges)]
            lacking |= dict.fromkeys(self._sort(kinds, location), location)
        for text, location in lacking.items():
            self.require_known(text, location)

    def _sort(self, kinds: list[Kind], location: Location) -> Iterator[Text]:
        """Note what the value has of the texts that these guards and steps name, and give the others."""
        self._spelled_out.update(it.attribute for it in kinds if "attribute" in it.types)  # type: ignore[attr-defined]
        if any(location.value is it for it in _ASK_ABOUT_A_FILE):  # its name is no secret
            return
        # Dynamo guards some values, such as that of a subclass of `str`, with a closure.
        functions = (it.function for it in kinds if type(it) is guards.Predicate)
        cells = [list(closures.variables(it).values()) for it in functions if type(it) is types.FunctionType]
        if enclosed := [it for it in inside(cells) if it not in self._names and it not in self._hidden]:
            self._hide(location, False, enclosed)
        for are_keys, chosen in ((True, _BY_KEY), (False, _BY_VALUE)):
            named = inside([list(vars(it).values()) for it in kinds if isinstance(it, chosen)])
            if not (wanted := [it for it in named if it not in self._names and it not in self._hidden]):
                continue
            absent = self._hide(location, are_keys, wanted)
            if are_keys and _holds_names(location):
                self._spelled_out.update(wanted)
            yield from absent

    def _hide(self, location: Location, are_keys: bool, texts: list[Text]) -> list[Text]:
        """Have loading take these from the value at the location. Gives those that it lacks."""
        present = set((among_keys if are_keys else inside)(location.value))
        if found := [it for it in texts if it in present]:
            self.sources.append(Source(location, are_keys, found))
            self._hidden.update(found)
        return [it for it in texts if it not in present]

    def _is_known(self, text: Text) -> bool:
        return text in self._hidden or text in self._names or text in self._spelled_out

    def require_known(self, value: object, location: Location | None = None) -> None:
        if not all(self.derive(it) or it in _of_the_compiler() for it in inside(value)):
            place = self._locations.words(location) if location else "a call"
            remedy = "Compute the text before the call, and keep it in a variable or an attribute"
            reason = f"it computes a text for {place}, which the entry would have to hold in the clear"
            raise NotSaveable(reason, remedy, location and self._locations.stack(location))

    def derive(self, text: Text, *, is_needed: bool = False) -> bool:
        """Find a way to make a computed text from others. Loading has those, and numbers are no secret.

        If the compiled code needs the text, what is left of it is kept as it is.
        """
        if not text or self._is_known(text):
            return True
        if isinstance(text, bytes):
            if is_derived := self.derive(os.fsdecode(text), is_needed=is_needed):
                self.recipes[text] = _encoded, os.fsdecode(text)
            return is_derived
        hidden = {os.fsdecode(it): it for it in self._hidden if it}  # the environment holds bytes
        if outer := min((it for it in hidden if text in it), default=None):
            self.recipes[text] = _cut, hidden[outer], outer.index(text), len(text)
            return True
        known = {**{it: it for it in (*self._names, *self._spelled_out) if isinstance(it, str)}, **hidden}
        longest_first = sorted((it for it in known if it and it in text), key=lambda it: (-len(it), it))
        parts = re.split(f"({'|'.join([*map(re.escape, longest_first), '[0-9]+'])})", text)
        if any(parts[::2]) and not is_needed:
            return False
        if hidden.keys() & parts:
            self.recipes[text] = _join, *(known.get(it, it) for it in parts if it)
        return True

    def is_public(self, key: object) -> bool:
        """Whether a key is a number, a name or a literal of the code, or a name that no guard hides."""
        if type(key) is not str:
            return type(key) is int
        return key in self._in_the_code or (key in self._spelled_out and key not in self._hidden)

    def is_hidden(self, text: object) -> bool:
        return text in self._hidden

    def pieces(self, printed: str) -> Pieces | None:
        """None if it shows a text that the entry may not keep."""
        found: list[Any] = _STRING_LITERAL.split(printed)
        if any("'" in it or '"' in it for it in found[::2]):  # a text has been cut short
            return None
        for index in range(1, len(found), 2):
            try:
                text = ast.literal_eval(found[index])
            except (SyntaxError, ValueError):
                return None
            if not self._is_known(text):
                return None
            found[index] = self.numbers.get(text, found[index])
        return tuple(found)


def joined(pieces: Pieces, texts: list[Text]) -> str:
    return "".join(it if isinstance(it, str) else repr(texts[it]) for it in pieces)
