"""Autocast's dtypes, which Dynamo folds into constants. Stock guards them only while autocast is on."""

from collections.abc import Iterator
from typing import Any

import torch

from tripguard._dynamo.operators import nodes_in

from ..framework import GuardCursor, Label, Patches, Trace, assumed, backend_key, manifest, strict_guard

_QUERIES = ("get_autocast_dtype", "get_autocast_gpu_dtype")


def install(patches: Patches) -> None:
    addresses = {id(getattr(torch, name)) for name in _QUERIES}

    def called(variable: Any, tx: Any, args: Any, kwargs: Any) -> None:
        if id(variable.value) in addresses and not kwargs and all(arg.is_python_constant() for arg in args):
            assumed().torch_state.add((variable.value, tuple(arg.as_python_constant() for arg in args)))

    patches.before(manifest.TORCH_FUNCTION_CALL, called)
    patches.before(manifest.BACKEND_CALLED, _compiling)


def _compiling(output: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    """Note the default dtype that `with torch.autocast(device)` takes, since the backend compiles it in."""
    for node in nodes_in(module):
        if node.target is torch.amp._enter_autocast:
            device, dtype, is_enabled = node.args[:3]
            if is_enabled and dtype is None:
                assumed().torch_state.add((torch.get_autocast_dtype, (device,)))
                backend_key.add(f"autocast on {device} to {torch.get_autocast_dtype(device)}")


def make_guards(trace: Trace) -> Iterator[Any]:
    for (query, arguments), stack in trace.assumed.torch_state.items():
        label = Label("TORCH_STATE", query.__name__)
        yield strict_guard(label, None, stack, _require_answer, query, arguments)


def _ask(query: Any, arguments: tuple[Any, ...]) -> object:
    try:
        return query(*arguments)
    except RuntimeError:  # for a device that has no autocast
        return None


def _require_answer(root: GuardCursor, query: Any, arguments: tuple[Any, ...]) -> None:
    answer, call = _ask(query, arguments), f"{query.__name__}({', '.join(map(repr, arguments))})"
    root.held(torch, "torch").require(lambda _: _ask(query, arguments) == answer, f"{call} == {answer}")
