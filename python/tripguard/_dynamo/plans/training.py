"""Plans the two methods of the `autograd.Function` that AOTAutograd makes for a graph that trains."""

import contextvars
import functools
import inspect
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch._dynamo import graph_bytecode_inputs
from torch._functorch._aot_autograd import runtime_wrappers
from torch._functorch._aot_autograd.schemas import OutputType

from tripguard import _core
from tripguard._dynamo.hooks import closures, manifest, survey
from tripguard._dynamo.plans import inductor
from tripguard._dynamo.plans.descriptions import Backward, DynamicDimensions, Forward, Function, Tangent
from tripguard._dynamo.plans.size_checks import Layout

_DIFFERENTIABLE = (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)


def copy_donated(inputs: list[Any], metadata: Any) -> None:
    """Replace the saved tensors that a backward graph will overwrite by copies."""
    for index in metadata.bw_donated_idxs or ():
        inputs[index] = torch._prims_common.clone_preserve_strides(inputs[index])


class Retainable:
    """A backward graph that overwrites some of its saved tensors. Under `retain_graph` it is given copies."""

    _boxed_call = True

    def __init__(self, graph: Function, metadata: Any) -> None:
        self.graph, self.metadata = graph, metadata

    def __call__(self, inputs: list[Any]) -> Any:
        if torch._C._autograd._get_current_graph_task_keep_graph():
            copy_donated(inputs, self.metadata)
        return self.graph(inputs)


def _is_covered(function: Any, settings: dict[str, Any]) -> bool:
    metadata = function.metadata
    return not (
        function.maybe_subclass_metadata
        or settings["backward_state_indices"]
        or metadata.num_graphsafe_rng_states
        or metadata.num_backward_tokens
        or metadata.is_rng_op_functionalized
        or inductor.is_wrapper(function.compiled_fw)
    )


def _forward(
    function: Any, without_autocast: Function | None, layouts: Mapping[int, Layout | None]
) -> Forward:
    metadata, parts = function.metadata, closures.variables(function.forward)
    return Forward(
        stock=function.forward,
        run=inductor.plan_call(function.compiled_fw, layouts),
        without_autocast=without_autocast,
        checked=metadata.tensors_saved_for_backwards_with_vc_check_slice,
        unchecked=metadata.tensors_saved_for_backwards_no_vc_check_slice,
        sizes=metadata.symints_saved_for_backwards_slice,
        opaque=metadata.opaque_objects_saved_for_backwards_slice,
        saved_as_is=tuple(
            i for i, it in enumerate(getattr(metadata, "saved_tensor_is_graph_input", ())) if it
        ),
        dynamic=tuple(DynamicDimensions(*it) for it in metadata.dynamic_saved_tensors_idxs.items()),
        finalize=parts["forward_epilogue"].finalize,
    )


def _tangents(metadata: Any) -> tuple[Tangent, ...]:
    """Autograd passes a gradient for each result. The graph takes those of the differentiable ones."""
    written = [metadata.input_info[it] for it in metadata.mutated_inp_runtime_indices]
    is_taken = [it.mutates_data and it.requires_grad for it in written]
    is_taken += [
        it.output_type in _DIFFERENTIABLE
        and issubclass(it.raw_type, torch.Tensor)
        and it.requires_grad_for_backward
        for it in metadata.output_info
    ]
    is_taken += [True] * metadata.num_intermediate_bases
    positions = [position for position, taken in enumerate(is_taken) if taken]
    tangents = []
    for position, expected in zip(positions, metadata.subclass_tangent_meta, strict=True):
        layout = expected.memory_format
        is_static = layout.memory_format is None
        sizes, strides = (tuple(layout.size), tuple(layout.stride)) if is_static else ((), ())
        coerce = functools.partial(runtime_wrappers.coerce_to_expected_memory_format, memory_format=layout)
        tangents.append(Tangent(position, is_static, sizes, strides, coerce))
    return tuple(tangents)


def _backward_graph(function: Any) -> Function | None:
    graph = function.compiled_bw
    if graph is None:
        return None
    if type(graph) is Retainable:  # the plan steps aside under `retain_graph`
        graph = graph.graph
    if not getattr(graph, "_boxed_call", False):  # PyTorch warns of that on each call
        return _core.unplanned(functools.partial(runtime_wrappers.call_func_at_runtime_with_args, graph))
    if closures.runs(graph, manifest.DISABLE_WRAPPER):
        graph = closures.variables(graph)["fn"]
    return inductor.plan_call(graph, {})


def _context_variables(*, copies: bool) -> contextvars.Context | None:
    """The context variables of the thread that called `backward`, which need not be this thread."""
    context = torch._C._get_obj_in_tls("context") if torch._C._is_key_in_tls("context") else None
    return context.copy() if copies and context is not None else context


def _restore_objects(objects: dict[int, object]) -> None:
    put = getattr(runtime_wrappers, "set_external_object_by_index", None)
    for index, value in objects.items():
        if put:
            put(index, value)
        else:
            table = graph_bytecode_inputs.index_to_external_object_weakref
            table[index] = weakref.ref(value)


def _backward(function: Any, without_autocast: Function | None) -> Backward:
    metadata, graph = function.metadata, function.compiled_bw
    return Backward(
        stock=function.backward,
        prepare=functools.partial(_backward_graph, function),
        without_autocast=without_autocast,
        gradient_count=metadata.num_mutated_inp_runtime_indices
        + metadata.num_outputs
        + metadata.num_intermediate_bases,
        tangents=_tangents(metadata),
        is_deterministic=torch._C._get_deterministic_algorithms if metadata.deterministic is False else None,
        donation=graph.metadata if type(graph) is Retainable else metadata,
        context_variables=functools.partial(_context_variables, copies=survey.release() >= 14),
        restore_objects=_restore_objects,
    )


def _like(stock: Function, native: Function) -> Any:
    """A static method with the name and signature of `stock`. Calls go straight to `native`."""

    @functools.wraps(stock)
    def method(*arguments: Any) -> Any:
        return native(*arguments)

    _core.skip_trampoline(method)
    return staticmethod(method)


def plan_function(apply: Any, layouts: Mapping[int, Layout | None]) -> Function | None:
    """Give the class native methods, and return a boxed `apply`. None if no plan covers it."""
    function = apply.__self__
    settings = closures.variables(inspect.unwrap(function._backward_impl))
    if not _is_covered(function, settings):
        return None
    without_autocast = torch._C._DisableAutocast if settings["disable_amp"] else None
    forward = _core.forward_plan(_forward(function, without_autocast, layouts))
    backward = _core.backward_plan(_backward(function, without_autocast))
    function.forward, function.backward = _like(function.forward, forward), _like(function.backward, backward)
    return _core.apply_plan(apply, forward)
