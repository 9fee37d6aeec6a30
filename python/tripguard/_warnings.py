"""Warnings that are given once for each cause."""

import warnings

_given: set[str] = set()


class TripguardWarning(UserWarning):
    """Tripguard has left something to stock PyTorch, or needs a decision from you."""

    __module__ = "tripguard"


def warn_once(message: str, *, cause: str | None = None, stacklevel: int = 2) -> None:
    """Warn, unless that has been done for `cause`, which is the message by default."""
    if (cause or message) not in _given:
        _given.add(cause or message)
        warnings.warn(message, TripguardWarning, stacklevel=stacklevel + 1)
