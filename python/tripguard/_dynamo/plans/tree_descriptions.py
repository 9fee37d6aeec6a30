"""What the engine is told of CUDA graph trees. Each class here describes the C++ class of the same name.

Lists and dicts are PyTorch's own, and the engine reads them afresh on each call. Tuples never change.
"""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

Function = Callable[..., Any]


class ConfigEntry(NamedTuple):
    fields: dict[str, Any]
    """Of a `_ConfigEntry` that is no alias."""
    unset: object


class Trees(NamedTuple):
    chooser_code: types.CodeType
    """Of the function that keeps one function of the manager's for each set of dynamic sizes."""
    describe_function: Function
    describe_recording: Function
    """These two give a native object, or None for what only PyTorch can run."""
    classes: tuple[type, ...]
    are_classes_stock: Callable[[], bool]
    """Asked whenever one of `classes` has changed."""
    extras: tuple[ConfigEntry, ...]
    """The settings that add work to a replay unless they are False."""
    capture_sizes: ConfigEntry
    rerecord_limit: ConfigEntry
    logs_mismatches: Callable[[], bool]
    step_box: type
    generation_tracker: object
    idle: object
    executing: object
    """Values of the manager's `path_state`."""
    forward: object
    backward: object
    """Values of its `mode`."""
    alignment: int
    checks_after_copying: bool
    """Whether the check that inputs were freed follows the copying of the others, or comes before it."""
    detaches_outputs: bool
    """Whether asking if an output is live takes its `grad_fn` away, if only PyTorch holds the tensor."""
    refuse_live_input: Function
    rebuild_output: Function
    """Takes a node and its outputs so far, and gives the next."""
    copy_all: Function
    storage_use_count: Function
    tensor_class: type
    parameter_class: type


class TreeCall(NamedTuple):
    trees: object
    stock: Function
    """Boxed."""
    per_thread: object
    """The `threading.local` that holds `compiled_fn`. None where that is a variable of `stock`."""


class TreeFunction(NamedTuple):
    id: object
    mode: object
    compile_id: object
    aligned: tuple[int, ...]
    """The inputs that PyTorch clones if they are misaligned."""
    fields: dict[str, Any]
    """The manager's."""
    warm_functions: dict[object, None]
    eager_edges: dict[object, dict[object, bool]]
    """By the id of a node and then of a function: whether that function runs eagerly after that node."""
    rerecordings: dict[object, dict[object, int]]


class FixedInput(NamedTuple):
    position: int
    address: int


class PathOutput(NamedTuple):
    references: list[Any]
    cached: list[Any]
    """The weak references to the storages of one node's outputs, and the tensors that it keeps."""
    position: int


class Recording(NamedTuple):
    id: object
    children: dict[object, list[Any]]
    input_count: int
    has_kernels: bool
    pooled: tuple[FixedInput, ...]
    """The inputs that are outputs of earlier graphs."""
    fixed: tuple[FixedInput, ...]
    """All that are not copied, such as parameters."""
    released: tuple[int, ...]
    """Those of `pooled` that the call lets go of before the replay."""
    dead_before: tuple[PathOutput, ...]
    dead_after: tuple[PathOutput, ...]
    """The outputs of earlier graphs that must be dead before and after the call lets go of its inputs."""
    path_outputs: tuple[PathOutput, ...]
    copied: tuple[int, ...]
    destinations: tuple[Any, ...]
    not_copied: tuple[int, ...]
    """The inputs that would be copied if they were tensors."""
    copies_plainly: bool
    """False if a destination overlaps itself."""
    cached_outputs: list[Any]
    constant_outputs: tuple[Any, ...]
    """For each output that is not cached: its value, or `...` if it is made anew on each call."""
