"""Finds PyTorch's wrappers around a compiled graph, and makes the plan that runs in their place.

The wrappers are left unchanged. They still serve calls that the engine has not checked, and those that the
plan does not cover.
"""

import functools
import inspect
import types
from typing import Any

import torch
from torch._functorch._aot_autograd import runtime_wrappers as wrappers

from tripguard import _core
from tripguard._dynamo.hooks import closures, manifest
from tripguard._dynamo.hooks.patches import Patches, report_failure, target_of
from tripguard._dynamo.plans import inductor, training
from tripguard._dynamo.plans.descriptions import DynamicDimensions, Function, GraphPlan, Output

Notes = dict[str, Any]
"""What `runtime.feeding` has noted of the graph, above all the layouts that guards require of its inputs."""


def _wrapper_made(wrapper: Any, _compiled_fn: Any, **settings: Any) -> None:
    wrapper._tripguard_settings = settings
    if context := torch._guards.TracingContext.try_get():
        context._tripguard_has_wrappers = True


def _output(handler: Any, is_training: bool) -> Output:
    if type(handler) is wrappers.NoopAliasHandler:
        return Output()
    if type(handler) is wrappers.IsInputHandler:
        return Output(input=handler.base_idx)
    steps = handler.view_meta_sequence
    regenerate = functools.partial(
        wrappers.gen_alias_from_base,
        target_requires_grad=handler.requires_grad,
        target_view_meta_sequence=steps,
        replay_views=handler.replay_views,
    )
    is_replayed = handler.replay_views and steps is not None
    is_known = is_replayed and not any(it.has_symbolic_inputs for it in steps.sequence)
    is_of_input = type(handler) is wrappers.AliasOfInputHandler
    return Output(
        input=handler.base_idx if is_of_input else -1,
        result=-1 if is_of_input else handler.base_idx,
        regenerate=regenerate,
        replay=torch._C._functionalization.apply_view_meta_sequence if is_known else None,
        steps=steps.sequence if is_known else None,
        requires_grad=bool(handler.requires_grad),
        box=wrappers.TensorAlias if is_training else None,
    )


def _graph_plan(forward: Any, own_inputs: list[Any], wrapper: Any, notes: Notes) -> GraphPlan:
    settings, parts = wrapper._tripguard_settings, closures.variables(wrapper)
    metadata, is_training = settings["runtime_metadata"], settings["trace_joint"]
    inner = parts["_inner_compiled_fn"]
    layouts = {position: notes["layouts_by_address"].get(id(it)) for position, it in enumerate(own_inputs)}
    layouts |= {len(own_inputs) + position: it for position, it in notes["layouts"].items()}
    if is_training:
        run = training.plan_function(closures.variables(inner)["f"], layouts)
    else:
        run = inductor.plan_call(inner, layouts)
        run = None if inductor.is_wrapper(run) else run
    handlers = [wrappers.make_output_handler(it, metadata, is_training) for it in metadata.output_info]
    dimensions = enumerate(it.dynamic_dims for it in metadata.output_info if metadata.dynamic_outputs)
    written_back = metadata.num_mutated_inp_runtime_indices
    written = metadata.mutated_graph_handled_indices_seen_by_autograd
    return GraphPlan(
        stock=forward,
        run=run or inner,
        is_whole=run is not None,
        is_training=bool(is_training),
        own_inputs=own_inputs,
        input_count=len(metadata.input_info),
        result_count=written_back + metadata.num_outputs + metadata.num_intermediate_bases,
        written=tuple(written) if settings["keep_input_mutations"] else (),
        detached=tuple(settings["indices_of_inps_to_detach"]),
        without_autocast=torch._C._DisableAutocast if settings["disable_amp"] else None,
        written_back=written_back,
        write_back=parts["_codegen_runtime_wrapper"].__globals__["_apply_mutations_"]
        if written_back
        else None,
        outputs=tuple(_output(it, is_training) for it in handlers if metadata.num_outputs_aliased),
        dynamic=tuple(DynamicDimensions(position, it) for position, it in dimensions if it is not None),
        final_grad_mode=metadata.grad_enabled_mutation,
    )


def is_aot_forward(function: object) -> bool:
    """Whether this is AOTAutograd's `forward(*args)`. Its namesake for compiled autograd takes a list."""
    if not isinstance(function, types.FunctionType) or not function.__code__.co_flags & inspect.CO_VARARGS:
        return False
    nested = inspect.unwrap(target_of(manifest.AOT_FORWARD)).__code__.co_consts
    return any(it is function.__code__ for it in nested)


def _plan(graph: Any, notes: Notes) -> Function | None:
    parts = closures.variables(graph)
    for name, row in manifest.GRAPH_IN_MODES.items():
        if closures.runs(graph, row):
            inner = _plan(parts[name], notes)
            return inner and closures.replacing(graph, name, inner)
    if closures.runs(graph, manifest.DISABLE_WRAPPER):
        return _plan(parts["fn"], notes)
    if not is_aot_forward(graph):
        return None
    wrapper = parts.get("runtime_fn") or parts["compiled_fn"]
    if type(wrapper) is manifest.SERIALIZABLE_CALL.owner():
        wrapper = wrapper.compiled_fn
    if not closures.runs(wrapper, manifest.RUNTIME_WRAPPER):
        return None
    # Entries that share a graph share its plan, as long as they guard all that the plan relies on.
    own_inputs = parts["params_buffers_flat"]
    layouts = notes["layouts"], [notes["layouts_by_address"].get(id(it)) for it in own_inputs]
    if "_tripguard_planned" not in vars(graph):
        graph._tripguard_planned = layouts, _core.graph_plan(_graph_plan(graph, own_inputs, wrapper, notes))
    return graph._tripguard_planned[1] if graph._tripguard_planned[0] == layouts else None


def make_plan(graph: Function, notes: Notes) -> Function:
    """Gives what to call in place of `graph` after a passing check."""
    if not notes["has_wrappers"]:
        return graph
    try:
        plan = _plan(graph, notes)
    except Exception as error:
        report_failure("plans", error)
        plan = None
    return plan or _core.unplanned(graph)


def install(patches: Patches) -> None:
    patches.after(manifest.RUNTIME_WRAPPER_MADE, _wrapper_made)
    _core.set_planner(make_plan)
    patches.on_undo(functools.partial(_core.set_planner, None))
