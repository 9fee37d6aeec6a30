"""Installed as `tripguard._core` on a Python that the engine cannot be built for.

The package then imports as usual, and `enable()` warns and leaves PyTorch alone.
"""

import collections
from typing import Any, NoReturn

from tripguard._interpreter import obstacle


class VerificationError(RuntimeError):
    """Never raised on this Python."""

    __module__ = "tripguard"


class _Absent:
    """A class, so that annotations can name it."""

    def __new__(cls, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(f"{obstacle()}.")


def counters() -> dict[str, Any]:
    return collections.defaultdict(int, invalidations={}, asides={}, alive={})


def __getattr__(name: str) -> type:
    if name.startswith("_"):
        raise AttributeError(name)
    return _Absent
