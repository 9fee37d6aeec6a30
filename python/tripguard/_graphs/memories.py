"""The memory from outside its own pool that a graph uses."""

import dataclasses
import gc
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tripguard import _core
from tripguard._collectors import lines
from tripguard._graphs import names
from tripguard._reports.records import Change, Line

# Who frees a storage's memory. `src/capture/storages.h` has the same numbers.
OWNED, SHARED, BORROWED = range(3)

Key = tuple[int, int, int]
"""A storage's own address, and the address and size of its memory."""

_IN_PLACE = "copy new values into it (copy_, or load_state_dict without assign=True)"
_ADVICE = {
    "freed": f"Keep the tensor alive for as long as the graph, and {_IN_PLACE}, or capture the graph again.",
    "moved": "Leave the tensor's storage where it is, or capture the graph again.",
    "resized": "Allocate the tensor at its largest size before the capture, or capture the graph again.",
}


@dataclasses.dataclass(eq=False, slots=True, weakref_slot=True)
class Memory:
    """One storage. All graphs that use it share this object."""

    key: Key
    user: str
    """The first operator or kernel that used it."""
    storage: _core.Storages
    """Just this one. It also keeps another storage from getting the same address."""
    is_checked: bool = True
    """False if its end says nothing of the memory."""
    owner: "Memory | None" = None
    """For a storage that only points into another's memory."""
    name: str | None = None
    """None until it has been looked for, and empty if it has none."""
    freed_at: Line | None = None
    _on_free: object = None

    def title(self) -> str:
        return self.name or f"<a tensor of {self.key[2]:,} bytes that {self.user} used>"

    def follow(self) -> None:
        """Have the line that frees it noted. A storage's Python object lives as long as the storage."""
        storage = None if self._on_free else torch.UntypedStorage._new_with_weak_ptr(self.key[0])
        if storage is not None:
            this = weakref.ref(self)
            self._on_free = weakref.ref(storage, lambda _: _note_free(this()))

    def change(self) -> Change | None:
        (_, old, old_bytes), (is_alive, new, new_bytes) = self.key, self.storage.now(0)
        if not self.is_checked or (new == old and new_bytes >= old_bytes):
            return None
        if not is_alive:
            kind, after = "freed", "freed"
        elif new_bytes != old_bytes:
            kind, after = "resized", f"resized to {new_bytes:,} bytes"
            after += f", moved to {new:#x}" * (new not in (0, old)) + ", and its old memory was freed" * (
                new != old
            )
        else:
            kind, after = "moved", f"moved to {new:#x}, and its old memory was freed"
        before = f"{old_bytes:,} bytes at {old:#x}"
        return Change(self.title(), before, after, kind, changed_at=self.freed_at, advice=_ADVICE[kind])


def _note_free(memory: Memory | None) -> None:
    if memory is not None:
        memory.freed_at = lines.caller()


_known: weakref.WeakValueDictionary[Key, Memory] = weakref.WeakValueDictionary()


def _all_tensors(stack: names.Stack) -> Iterator[object]:
    yield from (it for _, it in names.walk(stack))  # the collector does not list what `gc.freeze` has hidden
    yield from (it for it in gc.get_objects() if issubclass(type(it), torch.Tensor))


def _find_owners(aliases: list[Memory], owned: Iterable[Key], stack: names.Stack) -> None:
    """A tensor that `from_blob` or DLPack has made may go while its memory stays, and the other way round."""
    others = (it[:3] for it in map(_core.memory_of, _all_tensors(stack)) if it and it[3] == OWNED)
    for key in itertools.chain(owned, others):
        for alias in [it for it in aliases if key[1] <= it.key[1] < key[1] + key[2]]:
            alias.owner = _known.get(key) or _known.setdefault(
                key, Memory(key, alias.user, _core.Storages([key]))
            )
            alias.is_checked = False
            aliases.remove(alias)
        if not aliases:
            return


def used_by(rows: list[Any], stack: names.Stack) -> list[Memory]:
    """`rows` are those of `Recording.used_outside`."""
    found: dict[Key, Memory] = {}
    aliases: list[Memory] = []
    owned: list[Key] = []
    for row in rows:
        key, (tenure, is_on_host, is_new, is_alive, user) = row[:3], row[3:]
        if is_new and (is_on_host or not is_alive):
            continue  # one of the capture's own, though not from its pool
        if (memory := _known.get(key)) is None:
            memory = _known[key] = Memory(key, user, _core.Storages([key]))
            if tenure != OWNED:
                memory.is_checked = tenure == SHARED and is_alive
                aliases.append(memory)
        if tenure == OWNED and is_alive:
            owned.append(key)
        found[key] = memory
    if aliases:
        _find_owners(aliases, owned, stack)
    return list((found | {it.owner.key: it.owner for it in found.values() if it.owner}).values())
