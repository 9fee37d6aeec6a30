"""Finds the few entries that may fit a call, without opening the others.

A *probe* lists what an entry's guards require to be equal: this int, that tensor's sizes, the length of that
list. Entries that differ only in such values have one probe. Each is filed under a digest of its values, the
*answer*. A miss reads each probe's values from the call, and looks only there. The index decides nothing: an
entry that it finds is checked in full.
"""

import contextlib
import itertools
import json
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from tripguard import _core
from tripguard._dynamo.lowering.draft import Note
from tripguard._dynamo.saving import archives, locations, ranks
from tripguard._dynamo.saving.folder import Folder, kind_of
from tripguard._dynamo.saving.mirror import Mirror
from tripguard._engine import guards
from tripguard._engine.builder import Built
from tripguard._engine.kinds import GuardKind
from tripguard._objects.fingerprints import digest

Row = list[Any]
"""A source: its parent's row or None, its step's kind and arguments, its class's name if that is guarded, and
what to read of its value."""
RANK: Row = [None, "rank", [], None, ["value"]]
_MOST_SOURCES = 4096
_MOST_OTHERS = 8
_STEPS = {"local", "instance_dict", "closure", "defaults", "kwdefaults"}
_STEPS |= {"dict_key_at", "dict_value_at", "list_item", "tuple_item", "size"}
_BY_KEY = ("item", "dict_item")
_BY_NAME = ("attribute", "generic_attribute")
_ABSENT = object()
_SINGLETONS = {id(it) for it in (None, True, False)}


def _plain(value: Any) -> object:
    """The same for values that are equal, in any process. Values of other types are not told apart."""
    if isinstance(value, int | float):
        return hash(value) if value == value else "nan"
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return repr(value) if type(value) in (str, bytes, type(None), torch.dtype) else ""


def _read(value: Any, aspect: Any) -> object:
    if aspect == "value":
        return _plain(value)
    if aspect == "length":
        return next((it.__len__(value) for it in (list, tuple, dict) if issubclass(type(value), it)), None)
    if aspect == "keys":
        return sorted(str(_plain(it)) for it in dict.keys(value))
    sizes = torch._C.TensorBase.size(value)
    return str(value.dtype), [it for it, is_fixed in zip(sizes, aspect, strict=True) if is_fixed]


def _aspects(kinds: list[GuardKind]) -> Iterator[object]:
    for kind in kinds:
        if isinstance(kind, guards.Equals) or (type(kind) is guards.Is and kind.address in _SINGLETONS):
            yield "value"
        elif isinstance(kind, guards.Length):
            yield "length"
        elif isinstance(kind, guards.DictKeys):
            yield "keys"
        elif isinstance(kind, guards.Tensor):
            yield [it is not None for it in kind.sizes]


def _fixed_by(program: Any) -> Iterator[int]:
    """The operands of a shape guard that it requires to equal a constant."""
    match program:
        case ("equal", _, ("operand", number), ("constant", _)):
            yield number
        case ("and", *terms):
            yield from itertools.chain.from_iterable(map(_fixed_by, terms))


def probe_of(
    built: Built[Note],
    frame: Any,
    generated: Mapping[str, object],
    addresses: set[int],
    is_public: Callable[[object], bool],
) -> list[Row]:
    """The probe for an entry's guards. It leaves out each source that has a key which is not public.

    Args:
        generated: The globals that Dynamo has added. A new process lacks them when it looks.
        addresses: What `id()` and `hash()` have given, which differs in a new process.
    """
    tree, relations = built.tree, built.relation_kinds
    fixed = {
        it.operands[number]
        for kind, it in zip(relations, tree.relations, strict=True)
        for number in _fixed_by(getattr(kind, "program", None))
    }
    rows: list[Row] = []
    pending: list[tuple[int | None, _core.Node, int]] = [(None, tree.root, 0)]
    for parent, node, position in itertools.islice(pending, _MOST_SOURCES):  # the nearest come first
        offset = position + 1
        for step, child in node.edges:
            here, offset = offset, offset + child.size
            kind, arguments = step.kind, list(step.arguments)
            if kind == "constant" and arguments[0] is frame.f_globals:
                kind, arguments = "globals", []
            elif (
                kind in _BY_KEY
                and parent is not None
                and rows[parent][1] == "globals"
                and arguments[0] in generated
            ):
                if not isinstance(module := generated[arguments[0]], types.ModuleType):
                    continue
                if sys.modules.get(module.__name__) is not module:
                    continue
                kind, arguments = "module", [module.__name__]
            elif kind not in _STEPS and not (
                kind in (*_BY_KEY, *_BY_NAME) and is_public(arguments[0]) and arguments[0] not in addresses
            ):
                continue
            kinds = list(map(GuardKind.of, child.guards))
            has_a_class = any(type(it) in (guards.Type, guards.Tensor) for it in kinds)
            aspects = [*_aspects(kinds), *["value"] * (here in fixed)]
            pending.append((len(rows), child, here))
            rows.append([parent, kind, arguments, has_a_class, aspects])
    for row, value in zip(rows, _values(rows, frame), strict=True):
        row[3] = type(value).__name__ if row[3] else None
        if addresses and any(str(it) in repr(_plain(value)) for it in addresses):
            row[4] = []
        elif addresses and "keys" in row[4]:
            row[4].remove("keys")
    return _pruned(rows)


def _pruned(rows: list[Row]) -> list[Row]:
    """Only the rows that read something, or lead to one that does."""
    needed = set()
    for number in reversed(range(len(rows))):
        if rows[number][4] or number in needed:
            needed |= {number, rows[number][0]}
    kept = {old: new for new, old in enumerate(sorted(needed - {None}))}
    return [[kept.get(rows[it][0]), *rows[it][1:]] for it in kept]


def _values(rows: list[Row], frame: Any) -> list[object]:
    """Like a check of the guards, it takes no step from an object of the wrong class."""
    found: list[object] = []
    variables = frame.f_locals
    for parent, kind, arguments, class_name, _ in rows:
        value: object = _ABSENT
        try:
            if kind in ("globals", "rank"):
                value = frame.f_globals if kind == "globals" else ranks.own()
            elif kind == "module":
                value = sys.modules[arguments[0]]
            elif parent is None:
                value = locations.from_variables(variables, _core.Step(kind, *arguments))
            elif found[parent] is not _ABSENT:
                value = _core.Step(kind, *arguments)(found[parent])
        except Exception:  # a property may raise anything
            pass
        found.append(_ABSENT if type(class_name) is str and type(value).__name__ != class_name else value)
    return found


def _answer(branch: str, rows: list[Row], frame: Any) -> str:
    """It is too short to give away a secret among the values. Two that collide cost one more check."""
    read = []
    with torch._C.DisableTorchFunction():
        for row, value in zip(rows, _values(rows, frame), strict=True):
            for aspect in row[4]:
                try:
                    read.append(None if value is _ABSENT else _read(value, aspect))
                except Exception:
                    read.append(None)
    return f"{branch}/{digest(branch, repr(read))[:4]}"


def file_name(branch: str, key: bytes | None) -> str:
    return archives.named_for(f"{branch}/index", key)


class Index:
    """Of the entries of one function under one key, for one call."""

    def __init__(
        self, folder: Folder, function: str, key: str, frame: Any, prepare: Callable[[], object]
    ) -> None:
        self._folder, self._frame, self._prepare = folder, frame, prepare
        self._function, self._top = function[:16], f"{function[:16]}/{key[:16]}"
        self._places: dict[str, str] = {}
        """By the folder of a probe: that of this call's answer."""

    def _listers(self) -> list[Callable[[str], Iterable[str]]]:
        folder = self._folder
        return [folder.children, folder.remote_children] if isinstance(folder, Mirror) else [folder.children]

    def _place(self, branch: str) -> str | None:
        """The file of another key may do as well: a private folder is trusted without one."""
        of_any_key = (it for it in self._folder.children(branch) if kind_of(it) == "index")
        for name in (
            ()
            if branch in self._places
            else itertools.chain([file_name(branch, self._folder.key)], of_any_key)
        ):
            with contextlib.suppress(OSError, archives.DamagedError):  # `others` leads to its entries
                rows = json.loads(self._folder.read(name).parts["probe"])
                self._prepare()
                self._places[branch] = _answer(branch, rows, self._frame)
                break
        return self._places.get(branch)

    def matches(self, *, is_local: bool = False) -> Iterator[str]:
        """The entries that may fit. The remote store is asked only once the folder's are used up."""
        for children in self._listers()[: 1 if is_local else None]:
            places = filter(None, map(self._place, [it for it in children(self._top) if not kind_of(it)]))
            found = [it for place in places for it in children(place) if kind_of(it) == "entry"]
            # In the order of their compiles: one for fixed sizes comes first, and runs faster.
            yield from sorted(found, key=lambda it: (it.rpartition("/")[2][:3], -self._folder.last_use(it)))

    def _some(self, children: Callable[[str], Iterable[str]], name: str) -> Iterator[str]:
        if kind_of(name) is None:
            some = itertools.islice(children(name), 4 * _MOST_OTHERS)
            for child in sorted(some, key=lambda it: -self._folder.last_use(it)):
                yield from self._some(children, child)
        elif kind_of(name) in ("entry", "old"):
            yield name

    def others(self, *, under_any_key: bool = False) -> list[str]:
        """A few of the function's entries, to tell the user how they differ from the call."""
        top = self._function if under_any_key else self._top
        for children, most in zip(self._listers(), (_MOST_OTHERS, 2), strict=False):
            if found := list(itertools.islice(self._some(children, top), 1 if under_any_key else most)):
                return found
        return []

    def turn_name(self) -> str:
        """The same in processes whose calls the index cannot tell apart."""
        return f"{digest(self._top, sorted(self._places.values()))[:16]}.lock"

    def write(self, rows: list[Row], number: int, identity: str, archive: archives.Archive) -> str:
        """Save an entry, and give its name. `number` counts the function's earlier entries."""
        probe = json.dumps(rows)
        branch = f"{self._top}/{digest(probe)[:16]}"
        name = f"{_answer(branch, rows, self._frame)}/{min(number, 999):03}-{identity[:16]}.tripguard"
        # The entry goes first. A process that saw only the probe would wait for another turn than this one.
        self._folder.write(name, archive)
        if not self._folder.has(index := file_name(branch, self._folder.key)):
            self._folder.write(index, archives.Archive({}, {"probe": probe.encode()}))
        self.mark_used(name)
        return name

    def mark_used(self, name: str) -> None:
        for it in (file_name(name.rsplit("/", 2)[0], self._folder.key), name):
            self._folder.mark_used(it)
