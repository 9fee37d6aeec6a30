"""A frozen job proves that its cache is complete: it fails as soon as anything would be traced or built."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.saving.errors import FrozenError


class Halt(BaseException):
    """Ends a trace or a load. Dynamo would wrap an `Exception` in one of its own, or suppress it."""


_loading = contextvars.ContextVar[str | None]("frozen", default=None)


def error(function: str, what: str) -> FrozenError:
    return FrozenError(f"the cache is frozen, and {function} {what}")


@contextlib.contextmanager
def loading(function: str | None) -> Iterator[None]:
    """Forbid building, in the name of this function. With None, allow it."""
    token = _loading.set(function)
    try:
        yield
    except Halt as halt:
        raise error(str(function), *halt.args) from None
    finally:
        _loading.reset(token)


def function() -> str | None:
    return _loading.get()


def forbid(what: str) -> None:
    if _loading.get():
        raise Halt(what)


def _generating(_module: Any, *_: Any, is_backward: bool = False, **__: Any) -> None:
    if is_backward:
        forbid("would have its backward graph compiled: that had not run when the cache was filled")
    forbid("would have its graph compiled again: Inductor could not cache it, or finds that it has changed")


def install(patches: Patches) -> None:
    patches.before(manifest.CODE_GENERATED, _generating)
