import os
import pathlib
import subprocess
import sys
import textwrap

import pytest

import tripguard


class Shell:
    """Runs Python in a folder of its own."""

    def __init__(self, folder):
        self.folder = folder
        home = str(pathlib.Path(tripguard.__file__).parents[1])
        self.environment = {**os.environ, "PYTHONPATH": home, "OMP_NUM_THREADS": "1"}

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(text))

    def start(self, *arguments, **variables):
        pipes = dict.fromkeys(("stdout", "stderr"), subprocess.PIPE)
        command = [sys.executable, *arguments]
        return subprocess.Popen(
            command, cwd=self.folder, env=self.environment | variables, text=True, **pipes
        )

    def python(self, *arguments, **variables):
        with self.start(*arguments, **variables) as process:
            try:
                output, errors = process.communicate(timeout=400)
            finally:
                process.terminate()
        return subprocess.CompletedProcess(arguments, process.returncode, output, errors)

    def tripguard(self, *arguments, **variables):
        return self.python("-m", "tripguard", *arguments, **variables)


@pytest.fixture
def shell(tmp_path):
    return Shell(tmp_path)
