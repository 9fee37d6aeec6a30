"""Turning Tripguard, and its ban on recompiles, on and off. PyTorch is imported only by `enable()`."""

import contextlib
import gc
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator

from tripguard import _interpreter
from tripguard._dynamo.saving import options
from tripguard._dynamo.saving.errors import FrozenError
from tripguard._reports import history
from tripguard._warnings import warn_once

_lock = threading.RLock()
_wanted = threading.Event()


def is_wanted() -> bool:
    """Whether `enable()` has been called since the last `disable()`, even if it had no effect."""
    return _wanted.is_set()


def _step_aside(reason: str, cache: options.Options | None) -> None:
    if cache and cache.is_frozen:
        raise FrozenError(f"the frozen cache cannot be used: {reason}")
    warn_once(f"{reason}, so torch.compile keeps its stock guards.", stacklevel=3)


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Importing PyTorch's compiler makes many objects and no garbage. Looking for some only costs time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def enable(
    *,
    strict: bool = True,
    verify: bool = False,
    trace_changes: bool = False,
    cache: str | os.PathLike[str] | None = None,
    read_only: bool = False,
    frozen: bool = False,
    cuda_graphs: bool | None = None,
) -> None:
    """Check the guards of all code that `torch.compile` compiles from now on, in every thread.

    Calling it again changes the settings, and is otherwise harmless. It does nothing if the environment
    variable `TRIPGUARD_DISABLE` is set to anything but `0` or the empty string. On a nightly or a vendor's
    build of PyTorch, it first tests the engine against that build, once. If the two differ, it warns once,
    and adds the strict guards and reports that still fit. On a Python that it does not know, it warns once
    and leaves PyTorch alone.

    Args:
        strict: Also check what PyTorch skips or never checks. `False` keeps exactly PyTorch's guards.
        verify: Also run the plain evaluator and PyTorch's own guards on each check, and raise
            `VerificationError` if they, or the inputs that a graph gets, disagree. This is slow, and meant
            for tests.
        trace_changes: Have `explain()` name the line that made each change. This slows writes to the
            attributes and dicts that guards read, and needs Python 3.12.
        cache: A folder in which to save each compiled function with its guards, so that a later process
            starts without tracing. By default, the one that `TRIPGUARD_CACHE` names, if any. It holds code
            that will run, so it is refused if other users can write to it, unless `TRIPGUARD_CACHE_KEY`
            signs it. With that key it may also be a URL of fsspec's, such as `s3://bucket/prefix`.
        read_only: Load from the cache, and add nothing to it.
        frozen: Like `read_only`, and raise `FrozenError` as soon as anything would be traced or built.
        cuda_graphs: Also guard each CUDA graph that the program captures from now on, so that a stale replay
            raises `StaleGraphError`. By default it is off, unless `TRIPGUARD_CUDA_GRAPHS` is set to anything
            but `0` or the empty string.
    """
    if cuda_graphs is None:
        cuda_graphs = options.is_set("TRIPGUARD_CUDA_GRAPHS")
    flags = {"strict": strict, "verify": verify, "trace_changes": trace_changes, "cuda_graphs": cuda_graphs}
    for name, value in (flags | {"read_only": read_only, "frozen": frozen}).items():
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, not {value!r}")
    if options.is_set("TRIPGUARD_DISABLE"):
        _wanted.set()
        return
    wanted = options.Options.of(cache, read_only, frozen)
    _wanted.set()
    if sys.modules.get("torch") is None and importlib.util.find_spec("torch") is None:
        raise ImportError(
            "tripguard.enable() needs PyTorch: install it with `pip install torch`", name="torch"
        )
    if obstacle := _interpreter.obstacle():
        _step_aside(obstacle, wanted)
        return

    import torch

    with _lock, _without_collections():
        try:
            from tripguard import _plugin

            _plugin.enable(**flags, cache=wanted)
        except (ImportError, AttributeError) as error:
            cause = f"{type(error).__name__}: {error}"
            _step_aside(f"Tripguard does not know PyTorch {torch.__version__} ({cause})", wanted)


def disable() -> None:
    """Put PyTorch back as it was. Code that is compiled already stays, and PyTorch checks its guards."""
    _wanted.clear()
    with _lock:
        if (plugin := sys.modules.get("tripguard._plugin")) is not None:
            plugin.disable()


@contextlib.contextmanager
def no_recompiles(*, eager: bool = True) -> Iterator[None]:
    """Raise `RecompileError`, with the explanation, instead of compiling a function again.

    A function's first compile is allowed. The ban covers every thread. It also works as a decorator.

    Args:
        eager: `False` also raises for a call that would run eagerly past a limit on recompiles, and for
            code after a graph break that a warm function reaches for the first time.
    """
    if not isinstance(eager, bool):
        raise TypeError(f"eager must be True or False, not {eager!r}")
    if (worker := sys.modules.get("tripguard._cli.worker")) is not None:
        worker.start()  # `tripguard run` waits for the first `torch.compile`, which may be inside the block
    if not is_wanted():
        raise RuntimeError("no_recompiles() sees nothing until you call tripguard.enable()")
    with history.banning(allows_eager=eager):
        yield
