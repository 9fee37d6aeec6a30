"""Views whose `.data` was replaced by another dtype, as `module.double()` does to gradients.

Such a tensor still names its old base, and Dynamo fails to fake it. That would turn the recompile
that `tensor_metadata` asks for into an error.
"""

from typing import Any

import torch

from ..framework import Patches, manifest


def install(patches: Patches) -> None:
    patches.after(manifest.DESCRIBE_TENSOR, _described)


def _described(description: Any, describer: Any, tensor: Any, *args: Any, **kwargs: Any) -> None:
    base = description.base
    if base is not None and base.dtype != description.dtype and _has_left_its_base(tensor):
        vars(description).update(is_view=False, base=None, creation_meta=None)


def _has_left_its_base(view: Any) -> bool:
    plain = all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in (view, view._base))
    return plain and torch._C._has_storage(view) and not torch._C._is_alias_of(view, view._base)
