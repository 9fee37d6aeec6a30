"""What the cache on disk has done, for reports and for the log."""

import logging
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

log = logging.getLogger("tripguard.cache")
MOST_REASONS = 5


class Event(NamedTuple):
    kind: Literal["loaded", "saved", "rejected", "unsaveable"]
    """`rejected` means that a miss had saved entries, but none fitted, so it was compiled."""
    reasons: tuple[str, ...] = ()
    """How the nearest saved entry differs from the call, or why the new entry could not be saved."""
    seconds: float = 0.0
    manager: Any = None
    """The guard manager of a loaded entry. A listener must not keep it."""


listeners: list[Callable[[Any, Event], object]] = []
"""Functions to call with the frame that missed (`f_code`, `f_locals`, `f_globals`) and each event."""
