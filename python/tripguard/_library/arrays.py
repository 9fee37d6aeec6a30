"""The state of NumPy arrays, and how the strides of arrays and tensors follow their sizes."""

import sys
from collections.abc import Collection
from typing import Any

from tripguard._engine.objects import Fields


def array_pointer(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def digest(data: Any) -> str:
    import hashlib  # slow to load, and seldom needed

    return hashlib.sha256(data).hexdigest()[:32]


def array_state(array: Any) -> Fields:
    """A snapshot of an array's metadata and data. For an object array, the data are addresses."""
    plain = sys.modules["numpy"].asarray(array)
    return (
        ("dtype", repr(plain.dtype) if plain.dtype.names else plain.dtype.str),
        ("shape", plain.shape),
        ("strides", plain.strides),
        ("ctypes.data", array_pointer(plain)),
        ("flags.writeable", plain.flags.writeable),
        ("data", digest(repr(plain.tolist()).encode() if plain.dtype.kind == "T" else plain.tobytes())),
    )


def dependent_strides(
    sizes: tuple[int, ...], strides: tuple[int, ...], free: Collection[int]
) -> dict[int, int]:
    """Maps dimension `i` to `j` where `strides[i] == sizes[j] * strides[j]` depends on a `free` size."""
    follows: dict[int, int] = {}
    spans: dict[int, int] = {}
    for i in sorted(range(len(sizes)), key=lambda it: (strides[it], -it)):
        inner = spans.get(strides[i])
        if inner is not None and (inner in free or inner in follows):
            follows[i] = inner
        if strides[i] > 0:
            spans[strides[i] * max(sizes[i], 1)] = i
    return follows
