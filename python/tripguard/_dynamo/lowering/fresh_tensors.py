"""Mends stock's guard on a tensor that each check makes anew, as it does from a NumPy value.

Dynamo turns inference mode off while it traces, so the tensor that it made then is an ordinary one. A check
under inference mode makes an inference tensor, which has other dispatch keys. A guard that is modelled on the
first would fail on every call, even the one that it was made for. So it is modelled on the second.
"""

from typing import Any

import torch
from torch.utils.weak import TensorWeakRef

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches


def install(patches: Patches) -> None:
    patches.before(manifest.GUARD_CREATED, _model_on_what_a_check_finds)


def _model_on_what_a_check_finds(guard: Any, builder: Any) -> None:
    if not torch.is_inference_mode_enabled() or guard.create_fn_name() != "TENSOR_MATCH":
        return
    keywords = getattr(guard.create_fn, "keywords", {})
    traced = keywords.get("value")
    if isinstance(traced, TensorWeakRef):
        traced = traced()
    if traced is not None and not _is_inference(traced) and _is_inference(builder.get(guard)):
        keywords["value"] = None  # stock then takes the tensor from the source


def _is_inference(value: object) -> bool:
    with torch._C.DisableTorchFunction():
        return isinstance(value, torch.Tensor) and value.is_inference()
