"""What Dynamo asks of process groups and device meshes while it traces, and how to ask the same again."""

import importlib
import sys
import types
from typing import Any

import torch.distributed as dist

RANK_TAG = " compiled by rank "
"""In `cache_key_tag`, it says that the cache on disk is keeping the ranks apart in PyTorch's caches."""


def is_query(variable: Any) -> bool:
    """Whether this stands for a function of `torch.distributed` whose answer Dynamo compiles in."""
    function = variable.value
    if (
        type(function) is not types.FunctionType
        or function.__module__ != "torch.distributed.distributed_c10d"
    ):
        return False
    from torch._dynamo.variables.distributed import is_constant_pg_functions

    return bool(is_constant_pg_functions(function) or variable.can_constant_fold_through())


def is_group(value: object) -> bool:
    return dist.is_available() and issubclass(type(value), dist.ProcessGroup)


def is_mesh(value: object) -> bool:
    return dist.is_available() and issubclass(type(value), dist.DeviceMesh)


def is_on_a_mesh(value: object) -> bool:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())
    return issubclass(type(value), dtensor)


def ask(module: str | None, name: str, keywords: tuple[str, ...], *values: Any) -> object:
    """Call a function of the module, or else a method of the first value. The last values go by keyword."""
    owner, *given = (
        (sys.modules.get(module) or importlib.import_module(module), *values) if module else values
    )
    count = len(given) - len(keywords)
    return getattr(owner, name)(*given[:count], **dict(zip(keywords, given[count:], strict=True)))


def by_name() -> dict[str, Any]:
    return {name: group for group, name in list(dist.distributed_c10d._world.pg_names.items())}
