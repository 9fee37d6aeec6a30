"""State of PyTorch's that Dynamo folds into constants, and that its global state guard leaves out."""

from collections.abc import Iterator
from typing import Any

import torch

from tripguard._dynamo.operators import nodes_in

from ..framework import (
    GuardCursor,
    Label,
    Patches,
    Trace,
    assume,
    assumed,
    backend_key,
    manifest,
    strict_guard,
)

_AUTOCAST = ("get_autocast_dtype", "get_autocast_gpu_dtype")  # Stock guards them only while autocast is on.
_PROCESS_GROUP = ("is_initialized", "get_rank", "get_world_size")
_OF_A_GROUP = ("get_rank", "get_world_size", "get_process_group_ranks")
_METHODS = {"rank": "get_rank", "size": "get_world_size"}


def install(patches: Patches) -> None:
    queries = [getattr(torch, name) for name in _AUTOCAST]
    if torch.distributed.is_available():
        queries += [getattr(torch.distributed, name) for name in _PROCESS_GROUP]
    addresses = {id(query): query for query in queries}

    def called(variable: Any, tx: Any, args: Any, kwargs: Any) -> None:
        if id(variable.value) in addresses and not kwargs and all(arg.is_python_constant() for arg in args):
            constants = tuple(arg.as_python_constant() for arg in args)
            if all(constant is None or isinstance(constant, str) for constant in constants):
                assumed().torch_state.add((variable.value, constants))

    patches.before(manifest.TORCH_FUNCTION_CALL, called)
    patches.before(manifest.BACKEND_CALLED, _compiling)
    if torch.distributed.is_available():
        patches.before(manifest.TORCH_FUNCTION_CALL, _function_called)
        patches.before(manifest.OPAQUE_METHOD, _method_called)


def _function_called(variable: Any, _tx: Any, args: Any, kwargs: Any) -> None:
    if any(variable.value is getattr(torch.distributed, it) for it in _OF_A_GROUP):
        for group in (*args, *kwargs.values()):
            _asked_of(group, variable.value)


def _method_called(variable: Any, _tx: Any, name: str, *_: Any, **__: Any) -> None:
    if name in _METHODS:
        _asked_of(variable, getattr(torch.distributed, _METHODS[name]))


def _asked_of(group: Any, query: Any) -> None:
    """Dynamo compiles in the answer, and guards only that the next call gets some process group."""
    if group.source:
        label = Label("TORCH_STATE", query.__name__)
        assume(label, group.source, _require_of_group, query, of=torch.distributed.ProcessGroup)


def _require_of_group(cursor: GuardCursor, query: Any) -> None:
    answer = _ask(query, (cursor.value,))
    cursor.require(lambda it: _ask(query, (it,)) == answer, f"{query.__name__}({cursor.text}) == {answer}")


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
    except (RuntimeError, ValueError):
        return None


def _require_answer(root: GuardCursor, query: Any, arguments: tuple[Any, ...]) -> None:
    answer, call = _ask(query, arguments), f"{query.__name__}({', '.join(map(repr, arguments))})"
    root.held(torch, "torch").require(lambda _: _ask(query, arguments) == answer, f"{call} == {answer}")
