"""Guards on the metadata and data pointers of tensors and NumPy arrays."""

import sys
from collections.abc import Collection, Iterator
from typing import Any

from tripguard._library import pytorch
from tripguard._library.changes import Described, Difference, Note, join
from tripguard._library.contents import Spot

Fields = tuple[tuple[str, Any], ...]


def require_metadata(
    place: Spot, path: str, tensor: Any, sizes: Collection[int] = (), strides: Collection[int] = ()
) -> None:
    """The sizes and strides of the given dimensions may be anything."""
    adapter = pytorch.required()
    fields = dict(adapter.metadata(tensor))
    for name, free in (("shape", sizes), ("stride()", strides)):
        if free:
            fields[name] = tuple(None if i in free else it for i, it in enumerate(fields[name]))
    expected = tuple(fields.items())
    place.guards.setdefault(adapter.metadata_guard(tensor, expected), Note(path, expected, _of_metadata))


def _of_metadata(path: str, old: Fields, tensor: Any) -> Iterator[Difference]:
    adapter = pytorch.required()
    now = dict(adapter.metadata(tensor))
    changed = [(name, before) for name, before in old if not adapter.fits(now[name], before)]
    for name, before in changed:
        # The keys follow from the device and the layout, and say little to a reader.
        if name != "dispatch_keys" or len(changed) == 1:
            yield Difference(join(path, name), before, now[name])


def require_pointer(place: Spot, path: str, tensor: Any) -> bool:
    """False if the tensor has no memory of its own."""
    adapter = pytorch.required()
    address = adapter.data_pointer(tensor)
    if address is not None:
        place.guards.setdefault(adapter.pointer_guard(tensor, address), Note(path, address, _of_pointer))
    return address is not None


def _of_pointer(path: str, old: int, value: Any) -> list[Difference]:
    if not pytorch.is_tensor(value):
        return [Difference(path, Described(f"a tensor with data at {old:#x}"), value)]
    return [Difference(join(path, "data_ptr()"), old, pytorch.required().data_pointer(value))]


def array_pointer(array: Any) -> int:
    return int(array.__array_interface__["data"][0])


def digest(data: Any) -> str:
    import hashlib  # slow to load, and seldom needed

    return hashlib.sha256(data).hexdigest()[:32]


def array_state(array: Any) -> Fields:
    """The contents of an array of objects are their addresses."""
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
    """For each stride that follows from a free size, the dimension whose size times stride it is."""
    follows: dict[int, int] = {}
    spans: dict[int, int] = {}
    for i in sorted(range(len(sizes)), key=lambda it: (strides[it], -it)):
        inner = spans.get(strides[i])
        if inner is not None and (inner in free or inner in follows):
            follows[i] = inner
        if strides[i] > 0:
            spans[strides[i] * max(sizes[i], 1)] = i
    return follows
