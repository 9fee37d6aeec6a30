"""Whether the engine agrees with a build of PyTorch that is no official release.

`tripguard._trial` compares the two in a process of its own, so that nothing in this one changes, and a crash
costs only the engine. The verdict is kept among PyTorch's own caches, which it needs to be writable anyway.
"""

import contextlib
import functools
import hashlib
import json
import os
import subprocess
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock
import torch
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from tripguard import _core
from tripguard._dynamo.hooks import survey
from tripguard._objects.fingerprints import digest

ANSWER = "Tripguard's verdict: "
"""The trial prints this, and then as JSON the first disagreement, or null."""
is_on_trial = False
"""The trial sets this in its own process."""

_PATIENCE = 600  # in seconds
_PACKAGE = Path(__file__).parents[2]
_INSIDE = "TRIPGUARD_TRIAL"
_PROGRAM = "import sys; sys.path[:] = sys.argv[3:]; from tripguard._trial import main; main(*sys.argv[1:3])"
_DECISIVE = ("version.py", "_C.*", "lib/libc10.*", "_dynamo/**/*.py", "_functorch/_aot_autograd/*.py")


class Verdict(NamedTuple):
    problem: str | None
    """Why the engine must stay off, or None."""
    file: Path | None = None
    """Where it is kept, if it is."""


class _UnfinishedError(Exception):
    """The trial gave no verdict. The cause may be the machine's, so the next process tries again."""


def _contents(path: Path, most: int = -1) -> tuple[int, str]:
    with path.open("rb") as file:
        return path.stat().st_size, hashlib.sha256(file.read(most)).hexdigest()


def _key(home: Path) -> str | None:
    """Stands for the code of this PyTorch and of this Tripguard. None if PyTorch's guards cannot be read."""
    if not (guards := sorted(home.glob("lib/libtorch_python.*"))):
        return None
    files = [*guards, *(path for it in _DECISIVE for path in sorted(home.glob(it)))]
    files += [*sorted(_PACKAGE.rglob("*.py")), Path(_core.__file__)]
    try:
        # The library of kernels is too large to read. Its first page has the linker's hash of the whole.
        kernels = [_contents(it, 4096) for it in sorted(home.glob("lib/libtorch_cpu.*"))]
        return digest(survey.version(), survey.release(), sys.version, kernels, *map(_contents, files))
    except OSError:
        return None


def _record(key: str, problem: object) -> str:
    return json.dumps({"problem": problem, "checksum": digest(key, problem)})


def _read(file: Path) -> Verdict | None:
    try:
        problem = json.loads(text := file.read_text())["problem"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return None
    return Verdict(problem, file) if text == _record(file.stem, problem) else None


def _keep(file: Path, problem: str | None) -> Verdict:
    draft = file.with_suffix(f".{uuid.uuid4().hex}")
    try:
        draft.write_text(_record(file.stem, problem))
        draft.replace(file)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        return Verdict(problem)
    return Verdict(problem, file)


@contextlib.contextmanager
def _after_others(file: Path) -> Iterator[None]:
    """Of the ranks that start together, one holds the lock, and the rest wait until it has finished."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):  # without a lock, each runs its own trial
            file.parent.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(file.with_suffix(".lock"))
            try:
                held.enter_context(lock.acquire(timeout=0))
            except filelock.Timeout:
                lock.acquire(timeout=_PATIENCE)
                lock.release()  # if it has left no verdict, they must not try one after another
        yield


def _environment() -> dict[str, str]:
    """Without the job's settings for PyTorch and Tripguard, since the verdict is for every job."""
    settings = ("TRIPGUARD_", "TORCH_", "TORCHDYNAMO_", "TORCHINDUCTOR_", "PYTORCH_", "PYTHONWARNINGS")
    kept = {name: it for name, it in os.environ.items() if not name.startswith(settings)}
    kept |= {"CUDA_VISIBLE_DEVICES": "", "TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "OMP_NUM_THREADS": "1"}
    return kept | {_INSIDE: "1"}


def _run_trial() -> str | None:
    # In a bundled application the executable is the application, and in the trial a start-up file may enable.
    if not sys.executable or getattr(sys, "frozen", False) or _INSIDE in os.environ:
        raise _UnfinishedError("this process cannot start another Python")
    paths = [*(it for it in sys.path if isinstance(it, str)), str(_PACKAGE.parent)]
    command = [sys.executable, "-c", _PROGRAM, torch.__file__, str(survey.release()), *paths]
    try:
        done = subprocess.run(command, env=_environment(), input=b"", capture_output=True, timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        raise _UnfinishedError(f"it took more than {_PATIENCE} s") from None
    except OSError as error:
        raise _UnfinishedError(error) from None
    for line in done.stdout.decode(errors="replace").splitlines():
        if line.startswith(ANSWER):
            found = json.loads(line.removeprefix(ANSWER))
            return None if found is None else f"it disagrees with this build of PyTorch: {found}"
    said = done.stderr.decode(errors="replace").strip().splitlines()
    is_killed = done.returncode < 0 or not said
    raise _UnfinishedError(f"its process ended with status {done.returncode}" if is_killed else said[-1])


def _find() -> Verdict:
    if (key := _key(Path(torch.__file__).parent)) is None:
        return Verdict(_run_trial())
    file = Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default_cache_dir(), "tripguard", f"{key}.json")
    if known := _read(file):
        return known
    with _after_others(file):
        return _read(file) or _keep(file, _run_trial())


@functools.cache
def _verdict_for(_version: str) -> Verdict:
    try:
        return _find()
    except _UnfinishedError as error:
        return Verdict(f"its test against this build of PyTorch did not finish: {error}")


def of_this_build() -> Verdict:
    return Verdict(None) if is_on_trial else _verdict_for(survey.version())
