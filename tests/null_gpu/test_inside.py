"""Runs the tests of `inside/` on the null GPU. To run just some of them:

cd tests && python -m null_gpu -m pytest null_gpu/inside -k precision
"""

import re
import subprocess

from .stand_in import HERE


def test_those_inside_pass(gpu):
    arguments = ["-m", "pytest", "-q", "--show-capture=no", "-p", "no:cacheprovider", HERE / "inside"]
    run = gpu.python(*arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=1200)
    assert run.returncode == 0 and re.search(r"\d+ passed", run.stdout), run.stdout
