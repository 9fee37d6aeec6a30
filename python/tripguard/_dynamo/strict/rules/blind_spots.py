"""What a trace relies on, and no guard can mend, since Dynamo or the backend gets it wrong even afresh.

This rule adds no guard. It has `tripguard audit` name the function as unaudited.
"""

from typing import Any

import torch

from ..framework import Patches, assumed, manifest

_FROM_A_FAKE = ("_version", "retains_grad", "output_nr", "_backward_hooks", "_post_accumulate_grad_hooks")


def install(patches: Patches) -> None:
    patches.before(manifest.TENSOR_GETATTR, _attribute_read)
    patches.before(manifest.VALUE_WRAPPED, _wrapped)
    patches.before(manifest.BACKEND_CALLED, _compiling)
    patches.after(manifest.REGION_REUSE, _region_reused)


def _attribute_read(variable: Any, tx: Any, name: str) -> None:
    if name in _FROM_A_FAKE and variable.source is not None:
        assumed().unseen.add(f"it reads a tensor's {name}, which Dynamo takes from a stand-in")


def _wrapped(builder: Any, value: object) -> None:
    if issubclass(type(value), torch._dynamo.OptimizedModule):
        hooks = (
            vars(value).get(f"_{way}{when}_hooks") for way in ("forward", "backward") for when in ("", "_pre")
        )
        if any(hooks):
            assumed().unseen.add(
                "it calls a compiled module whose wrapper has hooks, which Dynamo does not run"
            )


def _compiling(output: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    backend = getattr(output.compiler_fn, "_torchdynamo_orig_backend", output.compiler_fn)
    is_inductor = getattr(backend, "compiler_name", None) == "inductor" or "inductor" in str(
        getattr(output.compiler_fn, "__name__", "")
    )
    if is_inductor and not torch.is_grad_enabled():
        from torch._inductor import config

        if getattr(backend, "config", {}).get("freezing", config.freezing):
            assumed().unseen.add("Inductor's freezing has compiled in the values of its parameters")


def _region_reused(is_reused: bool, *args: Any, **kwargs: Any) -> None:
    if is_reused:
        assumed().unseen.add("a reuse_hash_fn makes layers share the first one's guards")
