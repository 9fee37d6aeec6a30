"""What the engine is told of one graph. Each class here describes the C++ class of the same name.

A *boxed* function takes its inputs in one list, which it empties, so that it can free each after its last
use.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Function = Callable[..., Any]


class InductorCall(NamedTuple):
    graph: Any
    """The CompiledFxGraph. It is called as it is if `stock_call` or `generated` has been replaced since."""
    stock_call: Function
    generated: Function
    run: Function
    """Boxed. Either `generated`, or a copy of it with fewer checks."""
    debug_settings: dict[str, Any]
    thread_metrics: Any


class Regrouping(NamedTuple):
    input_count: int
    passed: tuple[int, ...]
    """The inputs that the first partition takes, in its order."""
    kept: tuple[int, ...]
    """Those that the function goes on to use, or to keep alive."""


class DynamicDimensions(NamedTuple):
    position: int
    dimensions: set[int]


class Output(NamedTuple):
    """One output: by default the graph's result; with only `input` set, that input; otherwise a view."""

    input: int = -1
    result: int = -1
    """A view's base is the input or the result with this index. The other index is -1."""
    regenerate: Function | None = None
    """PyTorch's way to make the view from its base, and from what the graph gave for it."""
    replay: Function | None = None
    """`replay(base, steps)` makes the view. None if its steps are not known."""
    steps: Any = None
    requires_grad: bool = False
    box: type | None = None
    """The class that results may be wrapped in."""


class GraphPlan(NamedTuple):
    stock: Function
    """PyTorch's own wrapper, for the calls that the plan does not cover."""
    run: Function
    """Boxed."""
    is_whole: bool
    """False if `run` is still one of PyTorch's wrappers."""
    is_training: bool
    own_inputs: list[Any]
    """Parameters that the graph holds itself. They come before the call's inputs."""
    input_count: int
    result_count: int
    written: tuple[int, ...]
    """The inputs that the graph mutates in place, whose version counters have to be incremented."""
    detached: tuple[int, ...]
    without_autocast: Function | None
    written_back: int
    """How many of the results are new values for mutated inputs."""
    write_back: Function | None
    outputs: tuple[Output, ...]
    """Empty if the results are the outputs."""
    dynamic: tuple[DynamicDimensions, ...]
    final_grad_mode: bool | None
    versioned_key: int = torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView).raw_repr()
    """A tensor with this dispatch key has a version counter."""
    increment_version: Function = torch._C._increment_version
    is_view_replay_enabled: Function = torch._C._is_view_replay_enabled
    set_view_replay_enabled: Function = torch._C._set_view_replay_enabled


class Forward(NamedTuple):
    stock: Function
    run: Function
    """Boxed."""
    without_autocast: Function | None
    checked: slice
    """Among the results, the tensors that are saved with a check of their versions."""
    unchecked: slice
    sizes: slice
    opaque: slice
    saved_as_is: tuple[int, ...]
    """Sorted indices of the saved tensors that are graph inputs. Any other is detached if it is a view."""
    dynamic: tuple[DynamicDimensions, ...]
    finalize: Function
    """Takes the context and the results, and gives what the function returns."""


class Tangent(NamedTuple):
    position: int
    is_static: bool
    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    coerce: Function
    """Gives the gradient in the layout that the graph expects."""


class Backward(NamedTuple):
    stock: Function
    prepare: Callable[[], Function | None]
    """Gives the boxed backward graph, once it has been compiled."""
    without_autocast: Function | None
    gradient_count: int
    tangents: tuple[Tangent, ...]
    is_deterministic: Function | None
    """If this gives true, the graph must not run."""
    donation: Any
    """Its `bw_donated_idxs` are the saved tensors that the graph overwrites."""
    context_variables: Function
    """Gives the `contextvars.Context` to run the graph in, or None."""
    restore_objects: Function
    """Takes the streams and other objects that the forward pass noted."""
    keeps_graph: Function = torch._C._autograd._get_current_graph_task_keep_graph
    tensor_class: type = torch.Tensor
