"""Whether a backend is Inductor, and what Inductor is set to do."""

from typing import Any

import torch
from torch._inductor import config

_NOT_FOR_CPP = "triton. cuda. cutlass. rocm. xpu. mtia. halide. cuda_backend xpu_backend tpu_backend"

_changed: dict[str, str] = {}
"""The text of each setting that was last given another value than its default, in any thread."""
texts: dict[str, str] = {"__name__": "torch._inductor.config"}
"""Recent releases keep each setting in a context variable, which no witness can watch, so guards read this.

A key lists the settings that some compile ignores. Its value is the rest of `_changed`, as one text.
"""


def note(name: str, text: str | None) -> None:
    """A setting has been assigned. None stands for its default."""
    if _changed.get(name) != text:
        _changed.update({name: text}) if text else _changed.pop(name, None)
        for ignored in texts.keys() - {"__name__"}:
            _refresh(ignored)


def watch(options: dict[str, Any], *, is_cpp: bool) -> str:
    """The key in `texts` for a compile. One that makes only C++ for the CPU ignores the settings for GPUs."""
    _refresh(ignored := " ".join([*sorted(options), *[_NOT_FOR_CPP] * is_cpp]))
    return ignored


def _refresh(ignored: str) -> None:
    words = set(ignored.split())
    kept = (it for it in sorted(_changed.items()) if words.isdisjoint((it[0], f"{it[0].split('.')[0]}.")))
    texts[ignored] = ", ".join(map("=".join, kept))


def options_of(backend: Any) -> dict[str, Any] | None:
    """The settings that `options=` and `mode=` override, or None for a backend that is not Inductor."""
    while not isinstance(backend, torch._TorchCompileInductorWrapper):
        module = getattr(backend, "__module__", None)
        if module in ("torch._dynamo.backends.inductor", "torch._inductor.compile_fx"):
            return {}
        wrapped = (getattr(backend, it, None) for it in ("_torchdynamo_orig_backend", "compiler_fn"))
        if (backend := next((it for it in wrapped if it is not None), None)) is None:
            return None
    return dict(backend.config)


def freezes(backend: Any) -> bool:
    """Another backend may call Inductor in turn, so the config counts for it too."""
    return not torch.is_grad_enabled() and (options_of(backend) or {}).get("freezing", config.freezing)
