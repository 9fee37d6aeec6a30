"""Global switches that choose among kernels. Eager code reads them on each call, and a backend just once."""

import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from ..framework import GuardCursor, Label, Trace, backend_key, notes, strict_guard
from . import values


class _Setting(NamedTuple):
    name: str
    """Under `torch.backends`."""
    getter: str
    """A function of `torch._C`, which the engine calls with no Python in between."""
    operators: str
    """A pattern for the names of the functions that it affects."""
    devices: str = "cpu cuda xpu"


_ATTENTION = "scaled_dot_product_attention|multi_head_attention|transformer_encoder_layer"
_CONVOLUTION = r"conv\dd|conv_transpose|convolution"
_RECURRENT = "^(lstm|gru|rnn_tanh|rnn_relu)$"
_NORMALIZATION = "batch_norm|instance_norm|ctc_loss|grid_sampler|affine_grid"
_SETTINGS = (
    _Setting("cuda.flash_sdp_enabled", "_get_flash_sdp_enabled", _ATTENTION),
    _Setting("cuda.math_sdp_enabled", "_get_math_sdp_enabled", _ATTENTION),
    _Setting(
        "cuda.fp16_bf16_reduction_math_sdp_allowed", "_get_math_sdp_allow_fp16_bf16_reduction", _ATTENTION
    ),
    _Setting("cuda.mem_efficient_sdp_enabled", "_get_mem_efficient_sdp_enabled", _ATTENTION, "cuda xpu"),
    _Setting("cuda.cudnn_sdp_enabled", "_get_cudnn_sdp_enabled", _ATTENTION, "cuda"),
    _Setting("overrideable_sdp_enabled", "_get_overrideable_sdp_enabled", _ATTENTION, "xpu"),
    _Setting("sdp_priority_order", "_get_sdp_priority_order", _ATTENTION, "cuda xpu"),
    _Setting("cudnn.enabled", "_get_cudnn_enabled", f"{_CONVOLUTION}|{_RECURRENT}|{_NORMALIZATION}", "cuda"),
    _Setting("cudnn.allow_tf32", "_get_cudnn_allow_tf32", _CONVOLUTION, "cuda"),
    _Setting("mkldnn.enabled", "_get_mkldnn_enabled", f"{_CONVOLUTION}|{_RECURRENT}", "cpu xpu"),
    _Setting("fill_uninitialized_memory", "_get_deterministic_fill_uninitialized_memory", "empty|^resize_"),
)


@functools.cache
def _affecting(operator: str) -> list[_Setting]:
    return [it for it in _SETTINGS if re.search(it.operators, operator) and hasattr(torch._C, it.getter)]


def _read(setting: _Setting) -> object:
    try:
        return getattr(torch._C, setting.getter)()
    except RuntimeError:  # PyTorch refuses where the program has mixed two ways to set it
        return None


def rely_on(operators: set[str], module: Any) -> None:
    """`operators` are the names of all that the graph `module` may call."""
    methods = {it.target for it in module.graph.nodes if it.op == "call_method"}
    if not (settings := {it for name in operators | methods for it in _affecting(name)}):
        return
    examples = (it.meta.get("example_value") for it in module.graph.nodes)
    devices = {it.device.type for it in examples if isinstance(it, torch.Tensor)}
    for setting in settings:
        is_idle = (
            setting.name == "fill_uninitialized_memory" and not torch.are_deterministic_algorithms_enabled()
        )
        if devices & set(setting.devices.split()) and not is_idle and (value := _read(setting)) is not None:
            notes.note("backend settings", setting)
            backend_key.add(f"{setting.name} {value}")


def make_guards(trace: Trace) -> Iterator[Any]:
    for setting, stack in sorted(trace.topic("backend settings").items(), key=lambda it: it[0]):
        yield strict_guard(Label("BACKEND_SETTING", setting.name), None, stack, _require, setting)


@functools.cache
def getters() -> dict[str, Any]:
    """Reports call a setting by the table's `__name__` and its key."""
    found = {it.name: getattr(torch._C, it.getter) for it in _SETTINGS if hasattr(torch._C, it.getter)}
    return {"__name__": "torch.backends", **found}


def _require(root: GuardCursor, setting: _Setting) -> None:
    name = setting.name
    getter = getters()[name]
    function = root.held(getters(), "torch.backends").step(
        "dict_getitem", f"torch.backends.{name}", getter, name
    )
    values.require_exact(function.step("call_function_no_args", f"{function.text}()", getter()))
