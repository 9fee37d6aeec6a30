"""Finds the line of the user's program in a stack that has PyTorch's frames too."""

import functools
import linecache
import os
import re
import site
import sys
import sysconfig
from types import FrameType

import torch

import tripguard
from tripguard._dynamo.lowering.draft import Note
from tripguard._explain.values import clipped
from tripguard._reports.records import Line

_IN_COMMENT = re.compile(r"# ([^#]+?):(\d+) in (\S+)")
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.*?)(?:_at_\d+)+$")


@functools.cache
def rules() -> tuple[tuple[str, bool], ...]:
    """The first prefix that fits a file says whether it is machinery. Packages may lie inside the stdlib."""
    ours = [os.path.dirname(str(package.__file__)) for package in (torch, tripguard)]
    folders = [*((it, True) for it in ours), *((it, False) for it in site.getsitepackages())]
    folders.append((sysconfig.get_path("stdlib"), True))
    return *((os.path.join(folder, ""), skip) for folder, skip in folders), ("<frozen ", True)


@functools.lru_cache(maxsize=256)
def is_machinery(file: str) -> bool:
    return next((skip for prefix, skip in rules() if file.startswith(prefix)), False)


@functools.lru_cache(maxsize=256)
def line(file: str, number: int, function: str) -> Line:
    text = clipped(linecache.getline(file, number).strip(), 120)
    return Line(file, number, _RESUMED.sub(r"\1", function), text)


def caller() -> Line | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_machinery(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and line(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def _whole_path(short: str) -> str | None:
    """PyTorch's logs cut the start off a path. It has read the line, so the file is in the cache."""
    return min((file for file in list(linecache.cache) if file.endswith(short)), key=len, default=None)


def relied_on(note: Note) -> Line | None:
    """The user's innermost line, or PyTorch's if the user has none, as in a compiled `nn.Sequential`."""
    stack = [(it.filename, it.lineno or 0, it.name) for it in reversed(note.user_stack or ())]
    if not stack and note.verbose_parts:  # a shape guard has its place in its text alone
        found = _IN_COMMENT.findall(note.verbose_parts[0][:2000])
        stack = [(file, int(number), name) for short, number, name in found if (file := _whole_path(short))]
    place = next((it for it in stack if not is_machinery(it[0])), None)
    place = place or next((it for it in stack if f"{os.sep}_dynamo{os.sep}" not in it[0]), None)
    return place and line(*place)
