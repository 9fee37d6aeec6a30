"""Every mutation case, played by one `check` process that forks for each.

`MUTATIONS_HALF=0` plays only the even ones, and `1` the odd ones.
"""

import json
import os
import pathlib
import subprocess
import sys

import pytest

from .cases import CASES

HALF = os.environ.get("MUTATIONS_HALF")


@pytest.fixture(scope="module")
def fault():
    command = [sys.executable, "-m", f"{__package__}.check", "--serve"]
    root = pathlib.Path(__file__).parents[__package__.count(".") + 1]
    with subprocess.Popen(
        command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as server:

        def ask(name):
            print(name, file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield ask


@pytest.mark.parametrize("name", list(CASES)[int(HALF) :: 2] if HALF else CASES)
def test_compiled_code_agrees_with_eager(fault, name):
    if (problem := fault(name)) and problem.startswith("skipped"):
        pytest.skip(problem)
    assert problem is None
