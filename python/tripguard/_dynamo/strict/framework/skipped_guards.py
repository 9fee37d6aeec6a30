"""Turns the guards that PyTorch skips for speed on or off, for one entry."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import target_of


@contextlib.contextmanager
def in_this_thread(strict: bool) -> Iterator[None]:
    """Override the settings that skip guards while guards are built, which is when most of them are read.

    A thread may have overridden the defaults, if only by leaving a `config.patch` block.
    """
    with contextlib.ExitStack() as stack:
        for entry in filter(None, map(target_of, manifest.SKIPPED_GUARDS)):
            stack.callback(_override(entry, not strict))
        yield


def _override(entry: Any, value: bool) -> Callable[[], None]:
    """Override a config entry. The result undoes that and, unlike `config.patch`, leaves no trace."""
    before = entry.user_override
    if hasattr(before, "reset"):  # a context variable
        return functools.partial(before.reset, before.set(value))
    entry.user_override = value
    return functools.partial(setattr, entry, "user_override", before)
