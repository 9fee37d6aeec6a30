"""The program's own listeners for recompiles."""

import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable
from typing import final

from tripguard import _core
from tripguard._reports.records import Recompile
from tripguard._warnings import warn_once


@final
class RecompileHandle(contextlib.AbstractContextManager["RecompileHandle"]):
    """Returned by `on_recompile`. As a context manager, it removes the callback when the block ends."""

    __module__ = "tripguard"

    def __init__(self, callback: Callable[[Recompile], object]) -> None:
        self._callback = callback

    def remove(self) -> None:
        """Stop calling the callback. Calling this again is harmless."""
        _handles.pop(self, None)

    def __exit__(self, *_exception: object) -> None:
        self.remove()


_handles: dict[RecompileHandle, None] = {}


def on_recompile(callback: Callable[[Recompile], object]) -> RecompileHandle:
    """Call `callback(record)` with each `Recompile` from now on, once its outcome is known.

    It runs on the thread of the call that missed, before that call goes on. If it raises, there is one
    warning, and the job goes on. Recompiles are seen while Tripguard is enabled.
    """
    if not callable(callback):
        raise TypeError(f"the callback must be callable, not {type(callback).__name__}")
    if inspect.iscoroutinefunction(callback):
        raise TypeError("the callback must be a plain function: nothing would await a coroutine")
    handle = RecompileHandle(callback)
    _handles[handle] = None
    return handle


def announce(recompile: Recompile) -> None:
    for handle in list(_handles):
        try:
            # The miss is still being served. As in a guard, compiled calls run eagerly and a reset is
            # deferred.
            if handle in _handles:
                _core.call_as_check(functools.partial(handle._callback, recompile))
        except (KeyboardInterrupt, SystemExit):  # the job is being told to stop
            raise
        except BaseException as error:
            text = "".join(traceback.format_exception(type(error), error, error.__traceback__.tb_next))  # type: ignore[union-attr]
            with contextlib.suppress(Warning):  # the program may have turned warnings into errors
                warn_once(
                    f"A callback of tripguard.on_recompile() raised. The job goes on.\n{text}",
                    cause=f"callback {id(handle)} {type(error).__name__}",
                )
