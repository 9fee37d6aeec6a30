"""The ways in which the cache on disk fails to serve a call. Each message is for the user."""

from typing import Any

MOVE_IT_OUT = "Move that out of the compiled code, or under torch.compiler.disable"


class NotSaveable(Exception):
    """Another process could not tell whether the entry fits.

    Args:
        reason: What stands in the way. It names the object.
        remedy: What the user can do about it.
        stack: Where the user's code relied on it. Without one, reports name the function's first line.
    """

    def __init__(self, reason: str, remedy: str = MOVE_IT_OUT, stack: Any = None) -> None:
        super().__init__(reason)
        self.remedy, self.stack = remedy, stack


class FrozenError(RuntimeError):
    """Under `frozen=True`, something would have been traced or built. The message says what, and why."""

    __module__ = "tripguard"


class Rejected(Exception):
    """A saved entry does not fit this process or this call. Each argument is one difference."""
