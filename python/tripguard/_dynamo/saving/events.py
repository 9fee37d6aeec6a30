"""What the cache on disk has done, for reports."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple


class Event(NamedTuple):
    kind: Literal["loaded", "saved", "rejected", "unsaveable"]
    """`rejected` is of a miss for which there were saved entries, none of which fitted. It was compiled."""
    reasons: tuple[str, ...] = ()
    """How the nearest saved entry differs from the call, or why the new entry could not be saved."""
    seconds: float = 0.0
    manager: Any = None
    """The guard manager of a loaded entry. A listener must not keep it."""


listeners: list[Callable[[Any, Event], object]] = []
"""Each gets the frame that missed, with its `f_code`, `f_locals` and `f_globals`, and the event."""
