"""Global switches that choose among kernels. Eager code reads them on each call, and a backend just once."""

import functools
import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from tripguard._dynamo import inductor, names
from tripguard._dynamo.operators import nodes_in

from ..framework import GuardCursor, Label, Patches, Trace, manifest, strict_guard
from . import values


class _Setting(NamedTuple):
    name: str
    """The setting's name under `torch.backends`."""
    getter: str
    """A function of `torch._C`, which the engine calls with no Python in between. It must never raise."""
    operators: str
    """A pattern for the names of the functions that it affects. An empty one fits every graph."""
    devices: str = "cpu cuda xpu"
    arguments: tuple[str, ...] = ()
    """The arguments to call the getter with."""


def _precision(owner: str, operators: str, device: str, *arguments: str) -> _Setting:
    """An `fp32_precision` setting. Older getters, as of `cudnn.allow_tf32`, raise once one of these is set.

    This getter always answers, and its answer follows the older switches and those that it inherits from.
    """
    return _Setting(f"{owner}.fp32_precision", "_get_fp32_precision_getter", operators, device, arguments)


_ATTENTION = "scaled_dot_product_attention|multi_head_attention|transformer_encoder_layer"
_CONVOLUTION = r"conv\dd|conv_transpose|convolution"
_RECURRENT = "^(lstm|gru|rnn_tanh|rnn_relu)$"
_NORMALIZATION = "batch_norm|instance_norm|ctc_loss|grid_sampler|affine_grid"
_FULL_PRECISION = ("ieee", "none")  # They choose the same kernels. `allow_tf32 = False` sets the second.
# Stock guards `cuda.matmul`. The kernels of `mkldnn.conv` and `mkldnn.rnn` read their precision on each call.
_CONVOLUTION_PRECISIONS = (
    _precision("cudnn.conv", _CONVOLUTION, "cuda", "cuda", "conv"),
    _precision("cudnn", _CONVOLUTION, "cuda", "cuda", "all"),  # Inductor reads this one instead, before 2.16
)
_CPU_MATMUL_PRECISION = _precision("mkldnn.matmul", "", "cpu", "mkldnn", "matmul")
_FILLING = _Setting(
    "fill_uninitialized_memory", "_get_deterministic_fill_uninitialized_memory", "empty|^resize_"
)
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
    *_CONVOLUTION_PRECISIONS,
    _precision("cudnn.rnn", _RECURRENT, "cuda", "cuda", "rnn"),
    _Setting("mkldnn.enabled", "_get_mkldnn_enabled", f"{_CONVOLUTION}|{_RECURRENT}", "cpu xpu"),
    _CPU_MATMUL_PRECISION,
    _FILLING,
)


def install(patches: Patches) -> None:
    names.tables[getters()["__name__"]] = getters()
    patches.after(manifest.INDUCTOR_KEY, _add_to_inductor_key)


def _add_to_inductor_key(_result: None, key: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    """Add the convolutions' precision to Inductor's cache key, which before 2.16 leaves it out.

    Inductor's own convolutions have it compiled in.
    The compile that a failed guard causes would get the old kernels back.
    """
    targets = {it.target for it in nodes_in(module) if _is_on_cuda(it.meta.get("val"))} if module else set()
    if targets & {torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default}:
        key.tripguard_precisions = [_meaning(_read(it)) for it in _CONVOLUTION_PRECISIONS]


def _is_on_cuda(results: object) -> bool:
    return any(isinstance(it, torch.Tensor) and it.is_cuda for it in tree_leaves(results))


@functools.cache
def _affecting(function: str) -> list[_Setting]:
    return [it for it in _SETTINGS if re.search(it.operators, function) and it.name in getters()]


def _read(setting: _Setting) -> object:
    return getters()[setting.name]()


def _meaning(value: object) -> object:
    return "ieee" if value in _FULL_PRECISION else value


def _is_idle(setting: _Setting, backend: Any) -> bool:
    if setting is _FILLING:
        return not torch.are_deterministic_algorithms_enabled()
    # Only freezing reads this one while compiling, to choose how to pack weights.
    return setting is _CPU_MATMUL_PRECISION and not inductor.freezes(backend)


def in_force(functions: Iterable[str], module: Any, backend: Any) -> dict[_Setting, str]:
    """The settings that affect the graph `module`, each in words. `functions` names all that it may call."""
    methods = {it.target for it in module.graph.nodes if it.op == "call_method"}
    settings = {it for name in {*functions, *methods, ""} for it in _affecting(name)}
    examples = (it.meta.get("example_value") for it in module.graph.nodes)
    devices = {it.device.type for it in examples if isinstance(it, torch.Tensor)}
    affecting = (it for it in settings if devices & set(it.devices.split()) and not _is_idle(it, backend))
    return {it: f"{it.name} {_meaning(_read(it))}" for it in sorted(affecting)}


def make_guards(trace: Trace) -> Iterator[Any]:
    for setting, stack in trace.assumed.backend_settings.items():
        yield strict_guard(Label("BACKEND_SETTING", setting.name), None, stack, _require, setting)


@functools.cache
def getters() -> dict[str, Any]:
    """The getter of each setting that this PyTorch has. Reports name one by `__name__` and its key."""
    table: dict[str, Any] = {"__name__": "torch.backends"}
    for setting in _SETTINGS:
        if getter := getattr(torch._C, setting.getter, None):
            table[setting.name] = (
                functools.partial(getter, *setting.arguments) if setting.arguments else getter
            )
    return table


def _require(root: GuardCursor, setting: _Setting) -> None:
    getter = root.held(getters(), "torch.backends").item(setting.name, f"torch.backends.{setting.name}")
    result = getter.step("call_function_no_args", f"{getter.text}()", getter.value())
    if result.value in _FULL_PRECISION:
        is_full = functools.partial(operator.contains, _FULL_PRECISION)
        result.require(is_full, f"{result.text} in {_FULL_PRECISION}")
    else:
        values.require_exact(result)
