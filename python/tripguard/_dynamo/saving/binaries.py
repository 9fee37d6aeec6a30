"""Loads the C++ kernels of a saved graph straight from the files that Inductor has built.

Inductor names each file by its compiler's command line. To work that out, it probes the processor and runs
the compiler and the preprocessor, which takes longer than all the rest of a load. An entry's key already
covers the processor and the settings, so the entry keeps the names. A file that is gone is built as usual.
"""

import contextlib
import contextvars
import os
from collections.abc import Iterator
from typing import Any

from torch._inductor.runtime.cache_dir_utils import cache_dir

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._objects.fingerprints import digest

Built = dict[str, tuple[str, str]]
"""By the digest of a kernel's source: Inductor's key for it, and its file within Inductor's folder."""

_loaded: dict[str, tuple[str, str]] = {}
"""The same, by the source itself, of each kernel that this process has loaded."""
_offered = contextvars.ContextVar[Built | None]("binaries", default=None)


def used_by(generated: str) -> Built:
    return {digest(source): it for source, it in list(_loaded.items()) if source in generated}


@contextlib.contextmanager
def offering(built: Built) -> Iterator[None]:
    token = _offered.set(built)
    try:
        yield
    finally:
        _offered.reset(token)


def _loading(original: Any, compiler: Any, argtypes: Any, source_code: str) -> Any:
    """Give the kernel, or a future of it."""
    from torch._inductor.codecache import CodeCacheFuture, CppPythonBindingsCodeCache, LambdaFuture

    def noted(kernel: Any) -> Any:
        module = kernel.__self__
        _loaded[source_code] = module.key, os.path.relpath(module.__file__, cache_dir())
        return kernel

    key, file = (_offered.get() or {}).get(digest(source_code), ("", ""))
    if key and os.path.exists(path := os.path.join(cache_dir(), file)):
        with contextlib.suppress(ImportError, OSError):  # another process may still be writing it
            return noted(CppPythonBindingsCodeCache._load_library(path, key).kernel)
    made = original(compiler, argtypes, source_code)
    return LambdaFuture(lambda: noted(made.result())) if isinstance(made, CodeCacheFuture) else noted(made)


def install(patches: Patches) -> None:
    patches.around(manifest.CPP_KERNEL_LOADED, _loading)
