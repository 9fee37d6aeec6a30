"""What untraced code learns from outside Python's objects. A guard asks each of these questions again."""

import hashlib
import importlib.util
import os
import stat
import time
from typing import Any

import torch

_SWITCHES = """
    cudnn_enabled cudnn_benchmark cudnn_deterministic cudnn_allow_tf32 cudnn_sdp_enabled mkldnn_enabled
    mkldnn_deterministic onednn_allow_tf32 nnpack_enabled cublas_allow_tf32 cublas_allow_fp16_accumulation
    cublas_allow_fp16_reduced_precision_reduction cublas_allow_bf16_reduced_precision_reduction
    math_sdp_enabled mem_efficient_sdp_enabled overrideable_sdp_enabled math_sdp_allow_fp16_bf16_reduction
    float32_matmul_precision fp32_precision_getter deterministic_fill_uninitialized_memory warnAlways qengine
    flash_sdp_enabled
"""
_GETTERS = [getattr(torch._C, f"_get_{it}", None) for it in _SWITCHES.split()] + [torch.is_anomaly_enabled]
_GETTERS += [torch.get_autocast_dtype, torch.initial_seed, torch.cuda.initial_seed, os.getcwd]
if torch.distributed.is_available():
    _GETTERS += [getattr(torch.distributed, it) for it in ("is_initialized", "get_rank", "get_world_size")]
GETTERS = {id(it) for it in _GETTERS if it}
"""They change nothing. Stock's guard on global state covers grad mode, autocast and the default dtype."""

# A file system's clock is coarse, so a file that is this young could change again and keep its time.
_YOUNG_NANOSECONDS = 2 * 10**9
_digests: dict[Any, tuple[object, str]] = {}


def file_contents(path: Any) -> str:
    """A digest. The file is read only if its size or its times have changed."""
    found = os.stat(path)
    stamp = found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    if not stat.S_ISREG(found.st_mode):  # reading a pipe would take from it
        return "no regular file"
    known, digest = _digests.get(path, (None, ""))
    if known != stamp:
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        _digests[path] = stamp if time.time_ns() - found.st_ctime_ns > _YOUNG_NANOSECONDS else None, digest
    return digest


def module_origin(name: str, package: str | None = None) -> object:
    """None if the module cannot be found."""
    return (spec := importlib.util.find_spec(name, package)) and str(spec.origin)


def folder_contents(path: Any) -> tuple[Any, ...]:
    return tuple(sorted(os.listdir(path)))


def subclass_names(cls: type) -> tuple[str, ...]:
    subclasses: list[type] = type.__subclasses__(cls)
    return tuple(f"{it.__module__}.{it.__qualname__}" for it in subclasses)
