"""Carries built code in an entry: Inductor's C++ libraries, and the one by which Triton reaches the driver.

Inductor names each library by its compiler's command line. To work that out, it probes the processor and runs
the compiler. An entry's key already covers the processor and the settings, so a load skips all of that.
"""

import contextlib
import contextvars
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._inductor.runtime.cache_dir_utils import cache_dir

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.saving import frozen
from tripguard._dynamo.saving.archives import Blob
from tripguard._dynamo.saving.events import log
from tripguard._objects.fingerprints import digest

Built = dict[str, bytes]
"""Each library by the digest of its source."""

_TRITONS = "Triton's "
_SMALLEST_BLOB = 1024
_loaded: dict[tuple[str, ...], str] = {}
"""By its sources: the file of each kernel that this process has loaded."""
_offered = contextvars.ContextVar[Built | None]("binaries", default=None)


def is_stored_apart(value: object) -> bool:
    """Whether this part of a compiled graph is to be a blob. Triton's binaries are bytes within it."""
    return type(value) is Blob or (type(value) is bytes and len(value) >= _SMALLEST_BLOB)


def used_by(generated: str) -> Built:
    files = {digest(*it): file for it, file in list(_loaded.items()) if all(part in generated for part in it)}
    return {name: Blob(Path(it).read_bytes()) for name, it in files.items() if os.path.exists(it)}


def _file_of(library: bytes) -> Path:
    """A library is loaded from Inductor's folder, and not from the cache, where others might swap it."""
    from torch._inductor.codecache import write_atomic

    path = Path(cache_dir(), "tripguard", f"lib{Blob(library).name[:32]}.so")
    if not path.exists() or path.read_bytes() != library:
        write_atomic(str(path), library, make_dirs=True)
    return path


def of_triton() -> dict[str, bytes]:
    """The library that Triton builds with the C compiler when it first uses a GPU, as a part of an entry."""
    driver = (triton := sys.modules.get("triton")) and triton.runtime.driver._active
    module: Any = getattr(getattr(getattr(driver, "utils", None), "load_binary", None), "__self__", None)
    with contextlib.suppress(AttributeError, OSError):
        return {_TRITONS + module.__name__: Blob(Path(module.__file__).read_bytes())}
    return {}


def start_triton(parts: Mapping[str, bytes]) -> None:
    if not any(it.startswith(_TRITONS) for it in parts) or not torch.accelerator.is_available():
        return
    from triton import knobs, runtime

    try:
        with knobs.build.scope(), knobs.cache.scope():
            knobs.build.impl = lambda name, *_: str(_file_of(parts[_TRITONS + name]))
            knobs.cache.dir = (
                f"{cache_dir()}/tripguard/triton"  # the default is in a home, which may be absent
            )
            runtime.driver.active  # noqa: B018
    except (KeyError, ImportError) as error:
        log.info("Triton cannot use its saved library: %r", error)
        frozen.forbid(f"would have Triton's library built, since the saved one does not load ({error})")


@contextlib.contextmanager
def offering(built: Built) -> Iterator[None]:
    token = _offered.set(built)
    try:
        yield
    finally:
        _offered.reset(token)


def _carried(cache: Any, sources: tuple[str, ...]) -> Any:
    """The kernel, or None if it has to be built."""
    reason = "the entry lacks it"
    if library := (_offered.get() or {}).get(digest(*sources)):
        if any("amx" in it.lower() for it in sources):
            torch.cpu._init_amx()  # asks Linux for those registers, as Inductor's probe would have
        try:
            path = _file_of(library)
            return getattr(cache._load_library(str(path), path.stem), cache.entry_function)
        except (ImportError, OSError) as error:  # as with an older C library
            log.info("a saved kernel does not load: %s", error)
            reason = f"the saved one does not load ({error})"
    frozen.forbid(f"would have a C++ kernel built, since {reason}")
    return None


def _noted(sources: tuple[str, ...], kernel: Any) -> Any:
    _loaded[sources] = kernel.__self__.__file__
    return kernel


def _loading(original: Any, compiler: Any, argtypes: Any, source_code: str) -> Any:
    """Give the kernel, or a future of it."""
    from torch._inductor.codecache import CodeCacheFuture, CppPythonBindingsCodeCache, LambdaFuture

    sources = (source_code,)
    made = _carried(CppPythonBindingsCodeCache, sources) or original(compiler, argtypes, source_code)
    if isinstance(made, CodeCacheFuture):
        return LambdaFuture(lambda: _noted(sources, made.result()))
    return _noted(sources, made)


def _loading_a_wrapper(original: Any, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    """Under `cpp_wrapper` the whole graph is one library. For a GPU it names files of this machine's."""
    if kwargs.get("device_type") != "cpu" or "main_code" not in kwargs:
        frozen.forbid("would have its C++ wrapper built")
        return original(*args, **kwargs)  # type: ignore[no-any-return]
    sources = kwargs["main_code"], kwargs.get("kernel_code") or ""
    kernel = _carried(original.__self__, sources)
    result = (lambda: kernel) if kernel else original(*args, **kwargs)
    return lambda: _noted(sources, result())


def install(patches: Patches) -> None:
    patches.around(manifest.CPP_KERNEL_LOADED, _loading)
    patches.around(manifest.CPP_WRAPPER_LOADED, _loading_a_wrapper)
