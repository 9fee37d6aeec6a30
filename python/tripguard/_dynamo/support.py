"""Which versions of PyTorch the plug-in knows."""

import functools
import re

import torch

from tripguard._warnings import warn_once

SUPPORTED = ((2, 10), (2, 12), (2, 13), (2, 14))


def torch_version() -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", str(torch.__version__))[:2])


@functools.cache
def guards_take_a_stack() -> bool:
    """Whether stock's methods for adding a guard take the user's stack, after the guard's text."""
    return torch_version() >= (2, 12)


def is_supported() -> bool:
    """Warns if it is not."""
    if torch_version() in SUPPORTED:
        return True
    known = ", ".join(f"{major}.{minor}" for major, minor in SUPPORTED)
    warn_once(
        f"Tripguard does not know PyTorch {torch.__version__} (it knows {known}), "
        "so torch.compile keeps its stock guards.",
        stacklevel=3,
    )
    return False
