"""Whether a backend is Inductor, and what Inductor is set to do."""

import sys
from typing import Any

import torch
from torch._inductor import config

_NOT_FOR_CPP = "triton. cuda. cutlass. rocm. xpu. mtia. halide. cuda_backend xpu_backend tpu_backend"

_changed: dict[str, str] = {}
"""The text of each setting that was last given another value than its default, in any thread."""
texts: dict[str, str] = {"__name__": "torch._inductor.config"}
"""The changed settings as guards read them. No witness can watch the context variables of recent releases.

A key lists the settings that some compile ignores. Its value is the rest of `_changed`, as one text.
"""


def note(name: str, text: str | None) -> None:
    """Record a setting's new value, as text. None means that it is back at its default."""
    if _changed.get(name) != text:
        _changed.update({name: text}) if text else _changed.pop(name, None)
        for ignored in texts.keys() - {"__name__"}:
            _refresh(ignored)


def watch(options: dict[str, Any], *, is_cpp: bool) -> str:
    """Add a compile's key to `texts`, and return it. One that makes only CPU C++ ignores the GPU settings."""
    _refresh(ignored := " ".join([*sorted(options), *[_NOT_FOR_CPP] * is_cpp]))
    return ignored


def _refresh(ignored: str) -> None:
    words = set(ignored.split())
    kept = (it for it in sorted(_changed.items()) if words.isdisjoint((it[0], f"{it[0].split('.')[0]}.")))
    texts[ignored] = ", ".join(map("=".join, kept))


def caches_graphs(backend: Any) -> bool:
    from torch._inductor import config

    return bool((options_of(backend) or {}).get("fx_graph_cache", config.fx_graph_cache))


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
    """Whether Inductor would freeze parameters. Its config counts for any backend, as that may call it."""
    return not torch.is_grad_enabled() and (options_of(backend) or {}).get("freezing", config.freezing)


def triton_source(value: Any) -> str | None:
    """What Inductor compiles of a Triton kernel, with its helpers, constants and configs. None for others."""
    triton: Any = sys.modules.get("triton")
    if triton is None or not issubclass(type(value), triton.KernelInterface):
        return None
    if not isinstance(value, triton.JITFunction):  # an autotuner, or a kernel with heuristics
        return f"{[it.all_kwargs() for it in getattr(value, 'configs', ())]} {triton_source(value.fn)}"
    from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code

    flags = value.do_not_specialize, value.do_not_specialize_on_alignment
    return f"{flags} {user_defined_triton_kernel_transitive_closure_source_code(value)}"
