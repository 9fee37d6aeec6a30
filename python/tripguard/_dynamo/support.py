"""Which versions of PyTorch the plug-in knows."""

import re

import torch

from tripguard._warnings import warn_once

SUPPORTED = ((2, 13), (2, 14))


def torch_version() -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", str(torch.__version__))[:2])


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
