"""A frozen job proves that its cache is complete: it fails as soon as anything would be traced or built."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any, NamedTuple

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.saving import late_imports
from tripguard._dynamo.saving.errors import FrozenError


class Halt(Exception):
    """Ends a trace or a load. PyTorch may wrap or suppress it, so whoever raises it also notes that."""


class _Ban(NamedTuple):
    function: str
    breaches: list[str]


_ban = contextvars.ContextVar[_Ban | None]("frozen", default=None)


def halt() -> None:
    raise Halt("the cache is frozen")


def error(function: str, what: str) -> FrozenError:
    return FrozenError(f"the cache is frozen, and {function} {what}")


@contextlib.contextmanager
def loading(function: str | None) -> Iterator[None]:
    """Forbid building, in the name of this function. With None, allow it."""
    token = _ban.set(ban := _Ban(function, []) if function else None)
    try:
        yield
    finally:
        _ban.reset(token)
        if ban and ban.breaches:
            raise error(ban.function, ban.breaches[0]) from None


def function() -> str | None:
    return ban.function if (ban := _ban.get()) else None


def forbid(what: str) -> None:
    if ban := _ban.get():
        ban.breaches.append(what)
        raise Halt(what)


def _generating(original: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("is_backward"):
        forbid("would have its backward graph compiled: that had not run when the cache was filled")
    forbid("would have its graph compiled again: Inductor could not cache it, or finds that it has changed")
    return original(*args, **kwargs)


def install(patches: Patches) -> None:
    hook = manifest.CODE_GENERATED
    late_imports.once_imported(patches, hook, lambda: patches.around(hook, _generating))
