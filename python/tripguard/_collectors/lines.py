"""Finds the line of the user's program in a stack that has PyTorch's frames too."""

import functools
import linecache
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator

from tripguard._dynamo.lowering.draft import Note
from tripguard._objects import owners
from tripguard._objects.owners import Owner
from tripguard._phrases.values import clipped
from tripguard._reports.records import Line

_IN_COMMENT = re.compile(r"# ([^#]+?):(\d+) in (\S+)")
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*?)(?:_at_\d+)+$")
_MACHINERY = (Owner.PYTORCH, Owner.TRIPGUARD, Owner.STANDARD_LIBRARY)


def rules() -> list[tuple[str, bool]]:
    """Path prefixes for the engine, each with whether `is_machinery` holds. The first match wins."""
    return [(prefix, owner in _MACHINERY) for prefix, owner in owners.folders()]


def is_machinery(file: str) -> bool:
    return owners.of_file(file) in _MACHINERY


@functools.lru_cache(maxsize=256)
def line(file: str, number: int, function: str) -> Line:
    text = clipped(linecache.getline(file, number).strip(), 120)
    return Line(file, number, _RESUMED.sub(r"\1", function), text)


def _running() -> Iterator[tuple[str, int, str]]:
    stack = traceback.walk_stack(sys._getframe(1))
    return ((it.f_code.co_filename, number or 0, it.f_code.co_name) for it, number in stack)


def caller() -> Line | None:
    return next((line(*it) for it in _running() if not is_machinery(it[0])), None)


def is_own(file: str) -> bool:
    """Whether the file is the user's to change."""
    return owners.of_file(file) is Owner.PROGRAM and not file.startswith("<eval_with_key>")


def own(traced: Iterable[tuple[str, int, str]] = ()) -> Line | None:
    """The user's innermost line, among places in a trace and then in the frames that are running.

    If the whole program is an installed package, it is the innermost line that is not PyTorch's.
    """
    places = [it for it in (*traced, *_running()) if not is_machinery(it[0])]
    return line(*next((it for it in places if is_own(it[0])), places[0])) if places else None


def _whole_path(short: str) -> str | None:
    """PyTorch's logs shorten paths. It has read the line, so `linecache` has the whole path."""
    return min((file for file in list(linecache.cache) if file.endswith(short)), key=len, default=None)


def _stack(note: Note) -> list[tuple[str, int, str]]:
    """Where the trace was when it added the guard, the innermost place first."""
    stack = [(it.filename, it.lineno or 0, it.name) for it in reversed(note.user_stack or ())]
    if not stack and note.verbose_parts:  # a shape guard has its location only in its text
        found = _IN_COMMENT.findall(note.verbose_parts[0][:2000])
        stack = [(file, int(number), name) for short, number, name in found if (file := _whole_path(short))]
    return stack


def relied_on(note: Note) -> Line | None:
    """The user's innermost line, or PyTorch's if the user has none, as in a compiled `nn.Sequential`."""
    stack = _stack(note)
    place = next((it for it in stack if not is_machinery(it[0])), None)
    place = place or next((it for it in stack if f"{os.sep}_dynamo{os.sep}" not in it[0]), None)
    return place and line(*place)


def reached_from(note: Note) -> Line | None:
    """If an installed package relied on the value, the traced line of the program that called into it."""
    stack = [it for it in _stack(note) if not is_machinery(it[0])]
    place = next((it for it in stack if is_own(it[0])), None)
    return line(*place) if place and place is not stack[0] else None
