"""Shows the recordings those kernels that do not go through PyTorch's dispatcher."""

import contextlib
import re
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tripguard import _core
from tripguard._dynamo.hooks import captures
from tripguard._dynamo.hooks.patches import Function, Patches
from tripguard._dynamo.runtime.trampolines import never_compile

_OTHER_KERNEL = re.compile(r"async_compile\.(?!triton\(|wait\(|multi_kernel\(|cpp_pybinding\()\w+\(")

_patches = Patches("captured_graphs")
_lock = threading.RLock()
_watchers: list[object] = []


def _unpacked(values: Iterable[Any]) -> Iterator[object]:
    """Triton takes tuples too, and its descriptors and reinterpreted tensors have a tensor inside."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _unpacked(value)
        elif type(fields := getattr(value, "__dict__", None)) is dict:
            yield from (it for it in fields.values() if isinstance(it, torch.Tensor))


@never_compile
def _note_triton(arguments: tuple[Any, ...]) -> None:
    _core.note_launch("a Triton kernel", tuple(_unpacked(arguments)))


def _triton(original: Function) -> Function:
    def launch(*arguments: Any) -> Any:
        _note_triton(arguments[6:])
        return original(*arguments)

    return launch


def _inductor_kernel(original: Function) -> Function:
    def run(kernel: Any, *arguments: Any, **keywords: Any) -> Any:
        _core.note_launch("compiled code", arguments)
        return original(kernel, *arguments, **keywords)

    return run


@never_compile
def _note_inputs(graph: Any, inputs: Iterable[object]) -> None:
    if graph.fx_kwargs.get("cpp_wrapper") or _OTHER_KERNEL.search(graph.source_code):
        values = (*inputs, *(graph.constants or {}).values())
        _core.note_launch(
            "compiled code", tuple(it for it in values if isinstance(it, torch.Tensor) and it.is_cuda)
        )


def _inductor_graph(original: Function) -> Function:
    """Where Inductor has made other kernels than Triton's, their arguments go unseen, so all inputs count."""

    def call(graph: Any, inputs: Any) -> Any:
        _note_inputs(graph, inputs)
        return original(graph, inputs)

    return call


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Outside a capture, a launch costs nothing more."""
    with _lock:
        if not _watchers:
            if captures.TRITON_LAUNCHED.owner_path.partition(":")[0] in sys.modules:
                _patches.wrap(captures.TRITON_LAUNCHED, _triton)
            _patches.wrap(captures.INDUCTOR_KERNEL_RUN, _inductor_kernel)
            _patches.wrap(captures.INDUCTOR_GRAPH_RUN, _inductor_graph)
        _watchers.append(None)
    try:
        yield
    finally:
        with _lock:
            _watchers.pop()
            if not _watchers:
                _patches.undo()
