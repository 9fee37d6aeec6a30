"""Saves where each guard came from. Notes are most of an entry's bytes, and are read only by reports."""

import functools
import pickle
import traceback
import typing
import zlib
from collections.abc import Sequence
from typing import Any, overload

from tripguard._dynamo.lowering.draft import Note
from tripguard._dynamo.saving.texts import Text, Texts, joined
from tripguard._engine.builder import Built

_PER_CHUNK = 256


def saved(built: Built[Note], texts: Texts) -> bytes:
    """Dynamo's text for a guard on a value shows that value, and reports can do without it."""
    stacks: dict[object, object] = {}
    label_of = functools.cache(lambda label: texts.pieces(label) or (label.partition("(")[0],))

    def plain(note: Note, has_text: bool) -> tuple[object, ...]:
        stack = tuple((it.filename, it.lineno, it.name) for it in note.user_stack or ())
        condition = (
            has_text and note.verbose_parts and texts.pieces(note.verbose_parts[0].partition("  # ")[0])
        )
        return condition, stacks.setdefault(stack, stack), note.strict, note.label and label_of(note.label)

    def chunks(notes: list[Note], with_text: int) -> tuple[int, list[bytes]]:
        rows = [plain(it, index < with_text) for index, it in enumerate(notes)]
        starts = range(0, len(rows), _PER_CHUNK)
        return len(rows), [zlib.compress(pickle.dumps(rows[it : it + _PER_CHUNK]), 1) for it in starts]

    of_the_root, of_relations = built.first_note[1], len(built.relation_notes)
    return pickle.dumps([chunks(built.guard_notes, of_the_root), chunks(built.relation_notes, of_relations)])


def loaded(data: bytes, texts: list[Text]) -> list[list[Note]]:
    """The notes of the guards, and those of the relations."""
    return [typing.cast(list[Note], _Notes(length, chunks, texts)) for length, chunks in pickle.loads(data)]


class _Notes(Sequence[Note]):
    def __init__(self, length: int, chunks: list[bytes], texts: list[Text]) -> None:
        self._length = length
        self._chunk = functools.cache(
            lambda number: [_note(texts, *it) for it in pickle.loads(zlib.decompress(chunks[number]))]
        )

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Note: ...
    @overload
    def __getitem__(self, index: slice) -> list[Note]: ...
    def __getitem__(self, index: int | slice) -> Note | list[Note]:
        chosen = range(self._length)[index]
        if isinstance(chosen, range):
            return [self[it] for it in chosen]
        return self._chunk(chosen // _PER_CHUNK)[chosen % _PER_CHUNK]


@functools.lru_cache(maxsize=256)
def _stack(frames: tuple[tuple[str, int, str], ...]) -> list[traceback.FrameSummary]:
    return [traceback.FrameSummary(*it, lookup_line=False) for it in frames]


def _note(texts: list[Text], condition: Any, frames: Any, strict: bool, label: Any) -> Note:
    parts = [joined(condition, texts)] if condition else []
    return Note(parts, _stack(frames), strict, label and joined(label, texts))
