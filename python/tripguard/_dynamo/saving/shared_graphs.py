"""Stores a graph once for all the entries that share it, and has them share it again when they are loaded.

An entry also keeps which of its values had been seen to change, so that a restart goes on where this process
would have.
"""

import contextlib
import dataclasses
import pickle
import types
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from tripguard._dynamo import names
from tripguard._dynamo.recompiles import history, sharing
from tripguard._dynamo.saving import archives, reading
from tripguard._dynamo.saving.errors import Rejected
from tripguard._dynamo.saving.texts import Text, Texts, joined
from tripguard._dynamo.saving.writing import Call, Writer
from tripguard._objects import owners


@dataclasses.dataclass
class Stored:
    """The files of one graph's entries. Each gets the parts that come late, such as a backward graph."""

    recording: Any
    name: str = dataclasses.field(default_factory=lambda: uuid.uuid4().hex)
    """It is also the salt of the hashes in the graph's blob."""
    reads_the_rank: bool = False
    adders: list[Callable[[Mapping[str, bytes]], object]] = dataclasses.field(default_factory=list)
    """Each adds parts to one of the files."""
    first: tuple[Any, str] | None = None
    """The folder and the name of the first file."""
    own_parts: frozenset[str] = frozenset()
    """The parts of the first file that are about its entry, and not about the graph."""

    def add_parts(self, parts: Mapping[str, bytes]) -> None:
        for add in self.adders:
            with contextlib.suppress(FileNotFoundError):  # it has made room for others
                add(parts)

    def parts_so_far(self) -> dict[str, bytes]:
        if self.first:
            with contextlib.suppress(OSError, archives.DamagedError):
                parts = self.first[0].read(self.first[1]).parts
                return {it: archives.Blob(parts[it]) for it in parts if it not in self.own_parts}
        return {}


def stored_graph(recording: Any) -> Stored:
    """Call this after the backend. If it was passed over, the result has the recording of an earlier call."""
    if (miss := history.current.get()) is None or miss.graph is None:
        return Stored(recording)
    miss.graph.saved = miss.graph.saved or Stored(None if miss.is_shared else recording)
    return miss.graph.saved  # type: ignore[no-any-return]


def _is_the_same_anywhere(value: object) -> bool:
    is_users_function = type(value) is types.FunctionType and owners.is_users(value.__module__)
    return not is_users_function and names.name_of(value) is not None


def written(stored: Stored, apart: Writer, code: Call) -> tuple[str, str, bool]:
    """The arguments for `load`. `apart` has written nothing else, so equal graphs give equal bytes."""
    blob = apart.blob(apart.write(code))
    return stored.name, blob, all(map(_is_the_same_anywhere, apart.bound.values()))


def load(reader: reading.Reader, name: str, blob: str, is_the_same_for_all: bool) -> Any:
    """Code that holds objects of the program's is read again, since this entry may lead to other ones."""
    miss, known = history.current.get(), sharing.loaded.get(name)
    if miss and known is None and not miss.may_call_the_backend():
        raise Rejected()
    code = (
        known.code if known and is_the_same_for_all else reader.read_apart(reader.blob(blob), name.encode())
    )
    if miss:
        miss.graph, miss.is_shared = known or sharing.Graph(code), known is not None
        sharing.loaded[name] = miss.graph
    return code


def changes_so_far(texts: Texts) -> bytes:
    """Of each source that has changed: how many values it has had, its shapes, and if it is generalised."""
    rows = []
    for name, value in miss.met.items() if (miss := history.current.get()) else ():
        assert miss is not None
        values = miss.history.values.get(name, set()) | {value}
        if len(values) > 1 and (pieces := texts.pieces(name)):
            shapes = sorted(it for it in values if type(it) is tuple)
            rows.append((pieces, len(values), shapes, name in miss.generalised))
    return pickle.dumps(rows)


def recall_changes(part: bytes, texts: list[Text]) -> None:
    """Numbers stand in for all values but one, which the value that this process meets makes up."""
    if miss := history.current.get():
        miss.generalised, miss.graph = [], None
        for pieces, count, shapes, is_generalised in pickle.loads(part):
            values = miss.history.values.setdefault(name := joined(pieces, texts), set())
            values.update(shapes or (it + 0.5 for it in range(count - 1)))
            miss.generalised += [name] * is_generalised
