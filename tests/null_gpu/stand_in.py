"""Builds the null GPU from `cuda/`, starts Python on it, and reads its log.

PyTorch's allocator, streams, CUDA graphs and Triton's compiler are real. Kernels are logged and never run, so
values and GPU times mean nothing. There are two devices, and no cuDNN.
"""

import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import torch

import tripguard

HERE = Path(__file__).parent
_NOT_INHERITED = ("CUDA_VISIBLE_DEVICES", "TRIPGUARD_CACHE")


def obstacle():
    """Why the null GPU cannot run here, or None."""
    if not (torch.version.cuda or "").startswith("13."):
        return "needs a CUDA 13 build of PyTorch"
    if importlib.util.find_spec("triton") is None:
        return "needs Triton"
    return None if shutil.which("gcc") else "needs gcc"


class NullGpu:
    """It keeps its library and the compilers' caches in `folder`. A real GPU must never get those caches."""

    def __init__(self, folder):
        triton = Path(importlib.util.find_spec("triton").origin).parent
        library = Path(folder, "libcuda.so.1")  # Triton links to this name
        # The runtime's own headers come first. They lack `crt/`, which Triton has.
        headers = [triton.parent / "nvidia/cu13/include", triton / "backends/nvidia/include"]
        options = ["-std=gnu2x", "-D_GNU_SOURCE", "-O1", "-Wall", "-shared", "-fPIC", "-pthread"]
        options += [*(f"-isystem{it}" for it in headers), f"-Wl,-soname,{library.name}"]
        subprocess.run(["gcc", *options, *sorted(HERE.glob("cuda/*.c")), "-ldl", "-o", library], check=True)
        self.folder = Path(folder)
        self._variables = {
            "LD_PRELOAD": str(library),
            "PYTHONPATH": os.pathsep.join([str(Path(tripguard.__file__).parents[1]), str(HERE.parent)]),
            "TRITON_LIBCUDA_PATH": str(folder),
            "TRITON_CACHE_DIR": str(self.folder / "triton"),
            "TORCHINDUCTOR_CACHE_DIR": str(self.folder / "inductor"),
            "TORCHINDUCTOR_COMPILE_THREADS": "1",
        }

    def python(self, *arguments, variables=(), **options):
        """Run Python on the null GPU. `options` are for `subprocess.run`."""
        inherited = {name: it for name, it in os.environ.items() if name not in _NOT_INHERITED}
        command = [sys.executable, *map(str, arguments)]
        return subprocess.run(
            command, env=inherited | self._variables | dict(variables), check=False, **options
        )


def is_loaded():
    """Whether this process is on the null GPU."""
    return hasattr(ctypes.CDLL(None), "null_gpu_take_log")


def take_text():
    """In a process on the null GPU, what it has logged since the last call."""
    take = ctypes.CDLL(None).null_gpu_take_log
    take.restype = ctypes.c_char_p
    return take().decode()


def take_log():
    """The lines of `take_text()`.

    Addresses, streams and events are numbered in order of appearance, so that two processes can be compared.
    The default stream is always `stream#0`.
    """
    seen = {"@": {}, "stream#": {"0": 0}, "event#": {}}

    def renumbered(match):
        numbers = seen[match[1]]
        return f"{match[1]}{numbers.setdefault(match[2], len(numbers))}"

    return re.sub(r"(@|stream#|event#)([0-9a-f]+)", renumbered, take_text()).splitlines()


if is_loaded():
    take_text()  # the null GPU logs from now on
