"""What the library needs to know of PyTorch. Nothing here imports `torch._dynamo`."""

import collections
import ctypes
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from tripguard import _core
from tripguard._engine import guards, steps
from tripguard._engine.kinds import GuardKind, StepKind
from tripguard._engine.objects import Fields, SameFields
from tripguard._torch import layout, tensors
from tripguard._warnings import warn_once

Tensor: Any = torch.Tensor
Module: Any = torch.nn.Module
Generator: Any = torch.Generator

MODULE_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# The dicts in which a module keeps what reads as its attributes.
REGISTRIES = ("_parameters", "_buffers", "_modules")
GLOBAL_HOOKS = tuple(f"_global{name}" for name in MODULE_HOOKS)
GLOBAL_HOOKS_HOME = torch.nn.modules.module

metadata, data_pointer, pointer_guard = tensors.metadata, tensors.data_pointer, tensors.pointer_guard
deterministic_algorithms = torch.are_deterministic_algorithms_enabled

_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: ("crow_indices", "col_indices", "values"),
    torch.sparse_bsr: ("crow_indices", "col_indices", "values"),
    torch.sparse_csc: ("ccol_indices", "row_indices", "values"),
    torch.sparse_bsc: ("ccol_indices", "row_indices", "values"),
}

# Only the tensor layout matters here: the guards below never read thread state in place.
if layout.connect().layout is None:
    warn_once(
        f"Tripguard does not know the tensor layout of PyTorch {torch.__version__}, so it reads tensors "
        "through the public API. That is as safe, but slower."
    )


def metadata_guard(example: Any, sizes: Collection[int] = (), strides: Collection[int] = ()) -> GuardKind:
    """A guard on a tensor's metadata. `sizes` and `strides` list the dimensions that may vary."""
    fields = dict(metadata(example))
    for name, free in (("shape", sizes), ("stride()", strides)):
        if free:
            fields[name] = tuple(None if i in free else it for i, it in enumerate(fields[name]))
    if fields["stride()"] is not None and "sizes" in (_core.inspect_tensor(example) or {}):
        with torch._C.DisableTorchFunction():
            guard = tensors.tensor_guard(example, type(example), None, fields["shape"], fields["stride()"])
        if guard.native()(example):  # reading in place agrees with the public API
            return guard
    return guards.Predicate(SameFields(metadata, tuple(fields.items())))


def sparse_parts(tensor: Any) -> tuple[tuple[str, object], ...]:
    """The shapes and addresses of a sparse tensor's indices and values. Empty for a dense tensor."""
    with torch._C.DisableTorchFunction():
        names = _SPARSE_PARTS.get(tensor.layout, ())
        parts = [(name, getattr(tensor.detach(), name)()) for name in names]
        return tuple((f"{name}()", (tuple(it.shape), data_pointer(it))) for name, it in parts)


def keeps_grad(tensor: Any) -> bool:
    with torch._C.DisableTorchFunction():
        return bool(tensor.is_leaf or tensor.retains_grad)


@functools.cache
def hooks_step(name: str) -> StepKind:
    """The step to one of a tensor's hook dicts. It reads memory directly if a probe finds the offset."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        probe = torch.zeros(1, device="cpu")
    hooks: object = collections.OrderedDict()
    getattr(torch._C.TensorBase, name).__set__(probe, hooks)
    word = ctypes.sizeof(ctypes.c_void_p)
    for offset in range(object.__basicsize__, torch._C.TensorBase.__basicsize__, word):
        if ctypes.c_void_p.from_address(id(probe) + offset).value == id(hooks):
            return steps.TensorField(offset)
    return steps.Apply(getattr(torch._C.TensorBase, name).__get__)


def generator_state(generator: Any) -> bytes:
    with torch._C.DisableTorchFunction():
        return bytes(generator.get_state().tolist())


def default_generator_state(device: str) -> bytes:
    where = torch.device(device)
    if where.type == "cpu":
        return generator_state(torch.default_generator)
    return bytes(torch.get_device_module(where).get_rng_state(where).tolist())


def thread_state() -> Fields:
    """The state that `thread_state_guards` checks, as names and values for reports."""
    function_modes, dispatch_modes = _get_current_function_mode_stack(), _get_current_dispatch_mode_stack()
    devices = [it.device for it in function_modes if type(it).__module__ == "torch.utils._device"]
    autocast = [it for it in ("cpu", "cuda", "xpu", "mps") if torch.is_autocast_enabled(it)]
    return (
        ("grad_mode", torch.is_grad_enabled()),
        ("inference_mode", torch.is_inference_mode_enabled()),
        ("autocast", tuple((it, torch.get_autocast_dtype(it)) for it in autocast)),
        ("default_dtype", torch.get_default_dtype()),
        ("default_device", str(devices[-1]) if devices else None),
        ("deterministic_algorithms", torch.are_deterministic_algorithms_enabled()),
        ("num_threads", torch.get_num_threads()),
        ("function_modes", tuple(f"{type(it).__qualname__} at {id(type(it)):#x}" for it in function_modes)),
        ("dispatch_modes", tuple(f"{type(it).__qualname__} at {id(type(it)):#x}" for it in dispatch_modes)),
    )


def thread_state_guards() -> tuple[GuardKind, list[Callable[[], object]], list[type]]:
    """A guard for a tree's root, functions whose results must stay the same, and the modes' classes."""
    native, modes = torch._C, [*_get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()]
    settings = guards.Check(native._dynamo.guards.GlobalStateGuard().check)
    counts = (native._len_torch_function_stack, native._len_torch_dispatch_stack)
    readers = [torch.is_inference_mode_enabled, *counts, *([thread_state] if modes else [])]
    return settings, readers, [type(it) for it in modes]
