"""What the engine's comments and docs claim about its layers, and about where no Python runs."""

import re
from pathlib import Path

import pytest

from tripguard import _core

from .support import run_python

SOURCE = Path(__file__).parents[2] / "src"
LAYERS = [
    "base",
    "watch",
    "tensor",
    "source",
    "guard",
    "shape",
    "witness",
    "cache",
    "dynamo",
    "plan",
    "capture",
    "python",
]


def test_each_folder_includes_only_those_before_it():
    assert sorted(LAYERS) == sorted(it.name for it in SOURCE.iterdir())
    backwards = [
        f"{path.relative_to(SOURCE)} includes {folder}"
        for path in SOURCE.glob("*/*.[ch]*")
        for folder in re.findall(r'#include "(\w+)/', path.read_text())
        if LAYERS.index(folder) > LAYERS.index(path.parent.name)
    ]
    assert backwards == []


@pytest.mark.skipif(not _core.checks_invariants, reason="needs a debug or sanitizer build")
def test_python_that_runs_while_a_witness_is_recorded_ends_the_process():
    """The guard takes any C function for one that runs no Python, which `len` need not be."""
    result = run_python(
        "from engine.support import Box, Subject, guards\n"
        "class Counted(dict):\n"
        "    def __len__(self): return 0\n"
        "subject = Subject()\n"
        "subject.value.require(None, guards.DictStamp(len, 0))\n"
        "subject.arm(Box(Counted()))"
    )
    assert "Python code ran during the recording of a witness" in result.stderr
