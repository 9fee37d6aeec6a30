"""Verifies the memory layout of this PyTorch's tensors and thread state, and gives it to the engine."""

import ctypes
import functools
import sys
from typing import NamedTuple

import torch

from tripguard import _core
from tripguard._torch import probes
from tripguard._torch.probes import zeros
from tripguard._torch.tensors import device_index, raw_keys, read_publicly

# Byte offsets, named as in src/base/torch_abi.h. The first column is for PyTorch 2.13 and later. The second
# is for older releases, where a TensorImpl also points to its interpreter, and pointers to nodes are wider.
_OFFSETS = {
    "impl": (16, 16),
    "storage": (16, 16),
    "autograd": (24, 24),
    "python_object": (48, 56),
    "rank": (56, 64),
    "storage_offset": (144, 152),
    "traits": (160, 168),
    "keys": (168, 176),
    "custom_traits": (0x9C << 48, 0x9C << 48),
    "grad": (40, 40),
    "grad_fn": (48, 48),
    "autograd_flags": (128, 144),
    "data": (16, 16),
}
LAYOUTS = [dict(zip(_OFFSETS, column, strict=True)) for column in zip(*_OFFSETS.values(), strict=True)]


def _word(address: int) -> int:
    return int(ctypes.c_uint64.from_address(address).value)


def _pointers_lead_right(layout: dict[str, int]) -> bool:
    """Verify the pointer offsets before the engine follows them. Each read stays in a live object."""
    bare, leaf = zeros(2), zeros(2, requires_grad=True)
    leaf.grad = zeros(2)

    def field(tensor: torch.Tensor, name: str) -> int:
        return _word(tensor._cdata + layout[name])

    return (
        _word(id(bare) + layout["impl"]) == bare._cdata
        and field(bare, "python_object") == id(bare)
        and (field(bare, "rank"), field(bare, "keys")) == (1, raw_keys(bare))
        and field(bare, "storage") == bare.untyped_storage()._cdata
        and _word(field(bare, "storage") + layout["data"]) == bare.data_ptr()
        and field(bare, "autograd") == 0 != field(leaf, "autograd")
        and _word(field(leaf, "autograd") + layout["grad"]) == leaf.grad._cdata
        # The gradient's Python object is owned by its TensorImpl.
        and sys.getrefcount(leaf.grad) > sys.getrefcount(zeros(2))
    )


def _reads_right(tensor: torch.Tensor) -> bool:
    seen = _core.inspect_tensor(tensor) or {}
    follows_base = tensor._is_view() and tensor.grad_fn is None and seen.get("requires_grad") is None
    gradient = tensor.grad if tensor.is_leaf else None
    return seen == {
        "dtype": seen.get("dtype"),
        "keys": raw_keys(tensor),
        "sizes": list(tensor.size()),
        "strides": list(tensor.stride()),
        "storage_offset": tensor.storage_offset(),
        "device_index": device_index(tensor),
        "requires_grad": None if follows_base else tensor.requires_grad,
        "storage": tensor.untyped_storage()._cdata,
        "grad": id(gradient),
    }


def _computed_tensors() -> list[torch.Tensor]:
    class Computed(torch.Tensor):  # type: ignore[misc]
        @classmethod
        def __torch_dispatch__(cls, *_: object, **__: object) -> object:
            return NotImplemented

    make = functools.partial(torch.Tensor._make_wrapper_subclass, Computed, (2,), device="cpu")
    policies = ("sizes", "strides")
    return [make(dispatch_device=True), *(make(dispatch_sizes_strides_policy=it) for it in policies)]


def _prove(layout: dict[str, int]) -> bool:
    if not _pointers_lead_right(layout):
        return False
    leaf, base = zeros(2, 3, requires_grad=True), zeros(7, 5)
    undefined = _word(_word(leaf._cdata + layout["autograd"]) + layout["grad"])
    _core.set_tensor_layout({**layout, "undefined": undefined})
    leaf.grad = zeros(2, 3)
    view = base[2:, 1:].t()
    base.requires_grad_()
    tensors = [
        *(leaf, leaf + 1, view, zeros(()), zeros(3).requires_grad_().requires_grad_(False)),
        *(zeros(2, 3, 4, 5, 6).transpose(0, 3), zeros(1, 2, 3, 1, 2, 3, 2).transpose(1, 5)),
    ]
    dtypes = (torch.float32, torch.float64, torch.int64, torch.bfloat16, torch.bool)
    codes = {(_core.inspect_tensor(zeros(1, dtype=dtype)) or {}).get("dtype") for dtype in dtypes}
    return (
        all(map(_reads_right, tensors))
        and len(codes) == len(dtypes)
        and not any("sizes" in (_core.inspect_tensor(it) or {}) for it in _computed_tensors())
    )


def _connect_thread_state() -> str | None:
    key, key_set = torch._C.DispatchKey, torch._C.DispatchKeySet
    python = key_set(key.Python) | key_set(key.PythonTLSSnapshot) | key_set(key.PythonDispatcher)
    everything = torch._C._dispatch_keyset_full()
    included, excluded = torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set
    # The releases that have a guard for fake tensors ignore the Fake key in tensor guards.
    hides_fake = hasattr(torch._C._dynamo.guards.GuardManager, "add_fake_tensor_match_guard")
    missing = _core.connect_thread_state(
        torch._C.__file__,
        included().raw_repr(),
        excluded().raw_repr(),
        (everything - everything).raw_repr(),
        python.raw_repr(),
        key_set(key.Fake).raw_repr() if hides_fake else 0,
    )
    if missing is not None:
        return f"it does not export {missing}"
    keys = torch._C._dispatch_keys(zeros(1))
    for context in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with context:
            seen = (keys | included()) - excluded() - python
            if _core.effective_keys(keys.raw_repr()) != seen.raw_repr():
                return "its thread-local dispatch keys have an unknown layout"
    with torch.autograd.graph.saved_tensors_hooks(id, id):
        sees_hooks = _core.has_saved_tensor_hooks()
    if not sees_hooks or _core.has_saved_tensor_hooks():
        return "its thread-local hooks for saved tensors have an unknown layout"
    return None


class Connection(NamedTuple):
    problem: str | None
    """Why the engine cannot guard this PyTorch's tensors at all."""
    layout: dict[str, int] | None
    """None if tensors are read through the public API, which is as safe, but slower."""


def _connect() -> Connection:
    for kind in (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size):
        _core.register_constant_type(kind)
    _core.set_tensor_class(torch._C.TensorBase, read_publicly)
    layout = None
    try:
        layout = next(filter(_prove, LAYOUTS), None)
    finally:
        if layout is None:
            _core.set_tensor_layout(None)
    return Connection(_connect_thread_state(), layout)


@functools.cache
def connect() -> Connection:
    return probes.run(_connect)
