"""Keeps in an entry the best config of each Triton kernel, so that it is not tuned again where Inductor's
folder is new. Inductor tunes a kernel when it first runs, so most are added to the entry's file later."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch._inductor.runtime.autotune_cache import AutotuneCache
from torch._inductor.runtime.cache_dir_utils import cache_dir

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.saving.archives import Blob

_KERNEL_FILE = re.compile(r"^# kernel path: (.+)$", re.MULTILINE)
_untuned: dict[Path, list[tuple[str, Callable[[str, bytes], object]]]] = {}
"""By the file that a result will have: the name of its part, and what adds that to an entry."""


def _moved(kernel_file: str) -> str:
    """Where this process's Inductor has the file."""
    return os.path.join(cache_dir(), *Path(kernel_file).parts[-2:])


def _result_files(generated: str) -> dict[str, Path]:
    files = {
        os.path.basename(it): AutotuneCache.create({}, _moved(it), "")
        for it in _KERNEL_FILE.findall(generated)
    }
    return {f"tuning of {name}": Path(it.local_cache[1]) for name, it in files.items()}


def collect(generated: str, keep_later: Callable[[str, bytes], object]) -> dict[str, bytes]:
    """The results so far, for the kernels of this code. Each later one is given to `keep_later`."""
    found: dict[str, bytes] = {}
    for name, path in _result_files(generated).items():
        try:
            found[name] = Blob(path.read_bytes())
        except OSError:
            _untuned.setdefault(path, []).append((name, keep_later))
    return found


def restore(code: Any, results: Mapping[str, bytes], later: Mapping[str, bytes]) -> None:
    from torch._inductor.codecache import write_atomic

    for it in code._triton_bundle.static_autotuners if code._triton_bundle else ():
        it.kernel.filename = it.kernel.filename and _moved(it.kernel.filename)
    for name, path in _result_files(code.source_code).items():
        if (name in later or name in results) and not path.exists():
            write_atomic(str(path), (later if name in later else results)[name], make_dirs=True)


def _tuned(_result: None, cache: Any, *_: Any, **__: Any) -> None:
    path = Path(cache.local_cache[1] if cache.local_cache else "")
    for name, keep in _untuned.pop(path, ()):
        with contextlib.suppress(OSError):
            keep(name, Blob(path.read_bytes()))


def install(patches: Patches) -> None:
    patches.after(manifest.KERNEL_TUNED, _tuned)
