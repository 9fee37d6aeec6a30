"""Tells a miss that only strict guards cause from one that stock would have too."""

import collections
import dataclasses
import types
from collections.abc import Callable, Iterable
from typing import Any

from torch._C._dynamo import eval_frame as frame_hooks

from tripguard import _core
from tripguard._dynamo.runtime import entries
from tripguard._dynamo.runtime.entries import ManagedEntry
from tripguard._engine.builder import Failure

_MOST_CONDITIONS = 16


@dataclasses.dataclass
class StrictMiss:
    """A miss that only strict guards cause. It holds the call's values, so it must not be kept."""

    original: ManagedEntry
    """The entry that stock would have run."""
    failures: list[Failure]
    labels: set[str | None]
    """The failing guards, as `relax` names them. None for one that is waived only with its whole function."""

    @property
    def change(self) -> int:
        """A number that is the same for calls that differ from the original in the same way."""
        return hash(tuple((*where, *map(_identity, values)) for *where, values in self.failures))

    def conditions(self) -> list[Callable[[dict[str, Any]], bool]]:
        """Tests of a call's variables that are true for as long as the change lasts."""
        if self.original.code_watch is None:  # what it relied on has been freed, which cannot be undone
            return []
        # One failure of each guard comes before the second of any.
        seen: collections.Counter[object] = collections.Counter()

        def rank(failure: Failure) -> int:
            seen[label := entries.strict_notes(self.original, failure)[0].label] += 1
            return seen[label]

        chosen = sorted(self.failures, key=rank)[:_MOST_CONDITIONS]
        return [_core.Entry(self.original.built.part(it)).fails for it in chosen]


def _identity(value: object) -> object:
    is_hashable = type(value) in (str, bytes, int, float)
    return value if is_hashable else id(value.__code__ if type(value) is types.FunctionType else value)


def _originals(code: types.CodeType, backend: object) -> Iterable[ManagedEntry]:
    """The entries that stock would have now, including those that died with a strict guard's object."""
    for entry in frame_hooks._debug_get_cache_entry_list(code):
        manager, is_here = entry.guard_manager, entries.region_of(entry) in (-1, entries.current_region())
        it = entries.managed_entry(manager) or vars(manager).get("_tripguard_outlived")
        if is_here and it and it.is_original and (it.backend is backend or it.backend == backend):
            yield it


def find(frame: Any, backend: object) -> StrictMiss | None:
    for original in list(_originals(frame.f_code, backend)):
        failures = original.built.failures(frame.f_locals)
        notes = [entries.strict_notes(original, it) for it in failures]
        if all(notes) and (failures or original.code_watch is None):
            labels = {it.label for group in notes for it in group}
            return StrictMiss(original, failures, labels)
    return None
