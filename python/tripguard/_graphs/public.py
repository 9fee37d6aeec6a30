"""What users call and catch. It imports no PyTorch."""

import sys
from collections.abc import Iterable
from typing import Any

from tripguard._reports.records import Change, Line
from tripguard._warnings import warn_once

ATTRIBUTE = "_tripguard_assumptions"
"""Where a guarded graph has its `assumptions.Assumptions`."""


class StaleGraphError(RuntimeError):
    """A CUDA graph was about to be replayed, though what it was captured with has changed."""

    __module__ = "tripguard"

    def __init__(self, message: str, changes: Iterable[Change] = (), captured_at: Line | None = None) -> None:
        super().__init__(message)
        self.changes = list(changes)
        """What `graph_changes` gave."""
        self.captured_at = captured_at
        """The line of the capture."""


def graph_changes(graph: Any, /) -> list[Change]:
    """What has changed of all that a `torch.cuda.CUDAGraph` was captured with. Empty if it may be replayed.

    A graph that is not guarded, as one that was captured before `enable(cuda_graphs=True)`, gives an empty
    list and a warning.
    """
    kind = getattr(sys.modules.get("torch.cuda.graphs"), "CUDAGraph", None)
    if kind is None or not isinstance(graph, kind):
        raise TypeError(f"graph_changes() takes a torch.cuda.CUDAGraph, not {type(graph).__qualname__}")
    if (assumed := getattr(graph, ATTRIBUTE, None)) is None:
        warn_once(
            "graph_changes() knows nothing of this graph. Tripguard guards those that the program itself "
            "captures after tripguard.enable(cuda_graphs=True)."
        )
        return []
    return list(assumed.changes())
