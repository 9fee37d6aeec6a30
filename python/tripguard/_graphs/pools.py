"""Tells the memory that captures allocate from the rest. A pool keeps that for its graphs, even if freed."""

import dataclasses
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from tripguard import _core

Range = tuple[int, int]
_IS_NEW, _IS_ALIVE = 5, 6  # in a row of `Recording.used_outside`


@dataclasses.dataclass(eq=False)
class Pool:
    """The graphs that use the pool keep this object alive."""

    left_by_captures: set[Range] = dataclasses.field(default_factory=set)


_pools = weakref.WeakValueDictionary[tuple[int, int], Pool]()


def can_be_listed() -> bool:
    """Other allocators than PyTorch's own, such as `cudaMallocAsync`, cannot say what lies in a pool."""
    return bool(torch.cuda.get_allocator_backend() == "native")


def _segments(pool: tuple[int, int] | None) -> list[dict[str, Any]]:
    return list(torch.cuda.memory_snapshot(pool, include_traces=False))


def _blocks(segments: Iterable[dict[str, Any]], *, in_use: bool = False) -> set[Range]:
    blocks = (it for segment in segments for it in segment["blocks"])
    wanted = (it for it in blocks if not in_use or it["state"] == "active_allocated")
    return {(it["address"], it["address"] + it["size"]) for it in wanted}


def _ranges(segments: Iterable[dict[str, Any]]) -> list[Range]:
    return [(it["address"], it["address"] + it["total_size"]) for it in segments]


def placed_in(pool: Any) -> set[Range]:
    """Before a capture: the tensors in its pool that no capture has made, as under `use_mem_pool`."""
    name = getattr(pool, "id", pool)
    if type(name) is not tuple or name == (0, 0) or not can_be_listed():
        return set()
    return _blocks(_segments(name), in_use=True) - _pools.get(name, Pool()).left_by_captures


def used_outside(graph: Any, recording: _core.Recording, placed: set[Range]) -> tuple[list[Any], list[Pool]]:
    """After a capture: the rows for memory that no capture has allocated, and what the graph must keep."""
    if not can_be_listed():
        # Compiled code allocates unseen, so what has not outlived the capture may be its own too.
        return [it for it in recording.used_outside([]) if it[_IS_ALIVE] and not it[_IS_NEW]], []
    own: list[Range] = []
    pools = []
    for name in graph.pools() if hasattr(graph, "pools") else [graph.pool()]:
        pools.append(pool := _pools.setdefault(name, Pool()))
        in_use = _blocks(segments := _segments(name), in_use=True)
        pool.left_by_captures = in_use - placed
        own += _blocks(segments) - (placed & in_use) if placed else _ranges(segments)
    rows = recording.used_outside(own)
    if hasattr(graph, "pools") or all(it[_IS_ALIVE] for it in rows):
        return rows, pools
    # Older releases do not say which pools a capture has turned to with `use_mem_pool`, for its temporaries.
    others = _ranges(it for it in _segments(None) if any(it["segment_pool_id"]))
    return [it for it in rows if it[_IS_ALIVE] or not any(a <= it[1] < b for a, b in others)], pools
