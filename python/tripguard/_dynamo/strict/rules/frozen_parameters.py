"""Parameters and buffers whose values Inductor's freezing has compiled in."""

from typing import Any

from tripguard._torch.tensors import pointer_guard

from ..framework import GuardCursor, Label, Patches, assume, assumed, manifest


def install(patches: Patches) -> None:
    patches.around(manifest.BACKEND_CALLED, _compiling)


def _compiling(original: Any, output: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Note the frozen tensors: Inductor blanks them in `params_flat`, which has the same order as `held`."""
    held = [*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False)]
    sources = dict(output.param_name_to_source or {})
    compiled = original(output, module, *args, **kwargs)
    for (name, tensor), kept in zip(held, output.tracing_context.params_flat or (), strict=False):
        if kept is None and name in sources:
            assume(Label("FROZEN_VALUE", sources[name].name), sources[name], _require_unwritten, id(tensor))
            if tensor.is_inference():
                assumed().unseen.add(
                    "Inductor's freezing has compiled in a tensor that has no version counter"
                )
    return compiled


def _require_unwritten(tensor: GuardCursor, address: int) -> None:
    if id(tensor.value) != address:  # `freezing_discard_parameters` replaces it
        return
    tensor.require_same()
    if pointer := pointer_guard(tensor.value):  # an assignment to `data` leaves the version as it was
        tensor.require(pointer, f"{tensor.text} keeps its memory")
    if not tensor.value.is_inference():
        version = tensor.attribute("_version")
        version.add("equals_match", f"{version.text} == {version.value}", version.value)
