"""Guards on tensors, and the public-API fallbacks for what the engine cannot read in place."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from tripguard import _core
from tripguard._engine import guards
from tripguard._engine.objects import Fields

_NO_STRIDES = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_NO_DTYPE = 1 << 16


def raw_keys(tensor: torch.Tensor) -> int:
    return int(torch._C._dispatch_keys(tensor).raw_repr())


def device_index(tensor: torch.Tensor) -> int:
    index = tensor.device.index
    return -1 if index is None else int(index)


def _strides(tensor: torch.Tensor) -> tuple[int, ...]:
    return (-1,) * tensor.dim() if tensor.layout in _NO_STRIDES else tuple(tensor.stride())


def is_strided(tensor: Any) -> bool:
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and not tensor.is_nested


def data_pointer(tensor: Any) -> int | None:
    """None for a tensor that has no memory of its own."""
    with torch._C.DisableTorchFunction():
        # A fake tensor would warn.
        if not torch._C._has_storage(tensor) or isinstance(tensor, torch._subclasses.FakeTensor):
            return None
        try:
            return int(torch._C.TensorBase.data_ptr(tensor))
        except RuntimeError:
            return None


def _extents(values: Collection[Any]) -> tuple[int | str, ...]:
    return tuple(it if type(it) is int else str(it) for it in values)


def metadata(tensor: Any) -> Fields:
    """A tensor's metadata as pairs of a name and a constant, read through the public API."""
    base = torch._C.TensorBase
    with torch._C.DisableTorchFunction():
        if not tensor.is_nested or tensor.layout != torch.strided:
            shape: object = _extents(base.size(tensor))
        else:
            shape = tuple(map(tuple, tensor._nested_tensor_size().tolist()))
        return (
            ("dtype", tensor.dtype),
            ("device", tensor.device),
            ("layout", tensor.layout),
            ("requires_grad", base.requires_grad.__get__(tensor)),
            ("shape", shape),
            ("stride()", _extents(base.stride(tensor)) if is_strided(tensor) else None),
            ("dispatch_keys", raw_keys(tensor)),
        )


def tensor_guard(
    example: Any, kind: type, keys: int | None, sizes: Sequence[int | None], strides: Sequence[int | None]
) -> guards.Tensor:
    """A guard for tensors like `example`. A size or stride of None may be anything.

    `keys` are compared as the calling thread sees them. With None, the tensor's own keys are compared.
    """
    return guards.Tensor(
        id(kind),
        raw_keys(example) if keys is None else _core.effective_keys(keys),
        keys is not None,
        (_core.inspect_tensor(example) or {}).get("dtype", 0),
        device_index(example),
        example.requires_grad,
        tuple(sizes or example.size()),
        tuple(strides or _strides(example)),
        example.dtype,
        example.device,
        example.layout,
        metadata,
    )


def pointer_guard(example: Any) -> guards.DataPointer | None:
    """None for a tensor that has no memory of its own."""
    if (address := data_pointer(example)) is None:
        return None
    with torch._C.DisableTorchFunction():
        dtype, size = (_core.inspect_tensor(example) or {}).get("dtype", 0), example.element_size()
    # A guard that reads in place is used only if it agrees with the public API on the example.
    is_right = guards.DataPointer(address, dtype, size, data_pointer).native()(example)
    return guards.DataPointer(address, dtype if is_right else _NO_DTYPE, size, data_pointer)


def _matches(tensor: torch.Tensor, guard: guards.Tensor) -> bool:
    wanted = guard.dtype, guard.device_index, guard.requires_grad, len(guard.sizes)
    if (tensor.dtype, device_index(tensor), tensor.requires_grad, tensor.dim()) != wanted:
        return False
    extents = zip((*guard.sizes, *guard.strides), (*tensor.size(), *_strides(tensor)), strict=False)
    return all(wanted is None or wanted == actual for wanted, actual in extents)


def read_publicly(tensor: torch.Tensor, name: str, *arguments: Any) -> object:
    """The engine calls this for a property that it cannot read in place."""
    match name:
        case "keys":
            return raw_keys(tensor)
        case "matches":
            return _matches(tensor, guards.Tensor(*arguments[0]))
        case "grad":
            return tensor.grad
        case "storage":
            return torch._C._storage_address(tensor) if torch._C._has_storage(tensor) else 0
    return getattr(torch._C.TensorBase, name)(tensor, *arguments)
