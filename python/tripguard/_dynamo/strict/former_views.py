"""Views whose `.data` was replaced by another dtype, as `module.double()` does to gradients.

Such a tensor still names its old base, and Dynamo fails to fake it. That would turn the recompile
that `tensor_metadata` asks for into an error.
"""

import dataclasses
import functools
from typing import Any

import torch
from torch._subclasses.meta_utils import MetaTensorDescriber

from ..patches import Patches


def install(patches: Patches) -> None:
    def without_old_base(original: Any) -> Any:
        @functools.wraps(original)
        def describe_tensor(describer: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
            description = original(describer, tensor, *args, **kwargs)
            base = description.base
            if base is not None and base.dtype != description.dtype and _has_left_its_base(tensor):
                return dataclasses.replace(description, is_view=False, base=None, creation_meta=None)
            return description

        return describe_tensor

    patches.wrap(MetaTensorDescriber, "describe_tensor", without_old_base)


def _has_left_its_base(view: Any) -> bool:
    plain = all(type(tensor) in (torch.Tensor, torch.nn.Parameter) for tensor in (view, view._base))
    return plain and torch._C._has_storage(view) and not torch._C._is_alias_of(view, view._base)
