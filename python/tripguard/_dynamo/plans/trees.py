"""Reads PyTorch's CUDA graph trees into the descriptions from which `src/plan/tree_call.h` replays them.

This is imported only once PyTorch has wrapped a graph in `cudagraphify`.
"""

import functools
import logging
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch._dynamo import eval_frame
from torch._inductor import config, utils
from torch._inductor import cudagraph_trees as stock
from torch.utils._config_module import _UNSET_SENTINEL

from tripguard import _core
from tripguard._dynamo.hooks import closures, manifest, survey
from tripguard._dynamo.hooks.patches import report_failure, target_of
from tripguard._dynamo.plans.tree_descriptions import (
    ConfigEntry,
    FixedInput,
    Function,
    PathOutput,
    Recording,
    TreeCall,
    TreeFunction,
    Trees,
)
from tripguard._torch import probes

_CLASSES = (stock.CUDAGraphTreeManager, stock.CUDAGraphNode, stock.StorageWeakRefWrapper)
_EXTRAS = ("force_cudagraphs_warmup", "fast_path_cudagraph_asserts", "force_cudagraph_sync")


def _is_stock(member: object) -> bool:
    """Whether a member of one of `_CLASSES` is plain data, or code that PyTorch's file defines."""
    if isinstance(member, property):
        return _is_stock(member.fget) and _is_stock(member.fset)
    if isinstance(member, staticmethod | classmethod):
        return _is_stock(member.__func__)
    if type(member) is types.FunctionType:
        return member.__globals__ is vars(stock)
    return not callable(member)


def _are_classes_stock() -> bool:
    return all(_is_stock(member) for it in _CLASSES for member in vars(it).values())


def _function(function: Any) -> object:
    aligned: Iterable[int] = ()
    if closures.runs(function, manifest.TREE_INPUTS_ALIGNED):
        parts = closures.variables(function)
        function, aligned = parts["model"], parts["inputs_to_check"]
    manager, function_id = function.func.__self__, function.keywords["function_id"]
    if type(manager) is not stock.CUDAGraphTreeManager or not _is_stock(function.func.__func__):
        return None
    has_skips = survey.release() >= 16
    description = TreeFunction(
        id=function_id,
        mode=manager.id_to_mode[function_id],
        compile_id=manager.id_to_compile_id[function_id],
        aligned=tuple(aligned),
        fields=vars(manager),
        warm_functions=manager.warmed_up_functions._dict,
        eager_edges=manager.skip_cudagraph if has_skips else manager.non_cudagraph_managed_mutation_hint,
        rerecordings=manager.num_rerecord,
    )
    return _core.tree_function(description)


def _constant_output(metadata: object, static_tensor: torch.Tensor | None) -> object:
    if not isinstance(metadata, dict):  # a number, or None
        return metadata
    return ... if static_tensor is None else static_tensor


def _recording(node: Any) -> object:
    if type(node) is not stock.CUDAGraphNode or not node.rerecord_if_static_inputs_change:
        return None
    release, path, inputs = survey.release(), list(node._path_from_root), node.reconstructed_inputs
    fixed = node.tensor_static_input_idxs if release >= 14 else node.static_input_idxs
    if any(node.static_input_data_ptrs[it] is None for it in fixed):
        return None
    to_copy = node.input_copy_idxs if release >= 16 else node.non_static_input_idx
    copied = tuple(it for it in to_copy if isinstance(inputs[it], torch.Tensor))

    def addresses(positions: list[int]) -> tuple[FixedInput, ...]:
        return tuple(FixedInput(it, node.static_input_data_ptrs[it]) for it in positions)

    def outputs(places: list[tuple[int, int]]) -> tuple[PathOutput, ...]:
        owners = ((path[depth], position) for depth, position in places)
        return tuple(PathOutput(it.outputs_weakrefs, it.cached_tensor_outputs, index) for it, index in owners)

    description = Recording(
        id=node.id,
        children=node.children,
        input_count=len(inputs),
        has_kernels=release < 14 or not node.wrapped_function.kernel_free_cudagraph,
        pooled=addresses(node.cudagraph_managed_idxs),
        fixed=addresses(fixed),
        released=tuple(it for it in node.cudagraph_managed_idxs if not node.preserved_aliased_inputs[it]),
        dead_before=outputs(node.expected_dead_indices_before_graph),
        dead_after=outputs(node.expected_dead_indices_after_graph),
        path_outputs=outputs(node.live_indices_after_graph),
        copied=copied,
        destinations=tuple(inputs[it] for it in copied),
        not_copied=tuple(it for it in to_copy if not isinstance(inputs[it], torch.Tensor)),
        copies_plainly=not any(
            node.expanded_dims[it] or torch._debug_has_internal_overlap(inputs[it]) for it in copied
        ),
        cached_outputs=node.cached_tensor_outputs,
        constant_outputs=tuple(map(_constant_output, node.outputs_metadata, node.static_output_tensors)),
    )
    return _core.tree_recording(description)


def _unless_it_fails(describe: Function, subject: object) -> object:
    try:
        return describe(subject)
    except Exception as error:
        report_failure("graph_trees", error)
        return None


def _rebuild_output(node: Any, earlier: list[Any]) -> Any:
    """Make an output that shares its storage with another, and tell the node of that storage."""
    position = len(earlier)
    metadata = node.outputs_metadata[position]
    storage = node.prepare_alias_info_for_tensor_construction(node.output_storage_alias[position], metadata)
    if isinstance(storage, int):
        storage = earlier[storage].untyped_storage()
    output = node._reconstruct_from_tensor_metadata(metadata, storage)
    node.outputs_weakrefs[position].swap_weakref(output.untyped_storage()._weak_ref())
    return output


def _refuse_live_input(method: Any) -> None:
    """Raise PyTorch's error for an input that is still live. A lambda in `method` gives the text."""
    codes = (it for it in method.__code__.co_consts if isinstance(it, types.CodeType))
    text = next(it for it in codes if it.co_name == "<lambda>" and not it.co_names and not it.co_freevars)
    torch._check(False, types.FunctionType(text, {}))


def _setting(name: str) -> ConfigEntry:
    entry = config._config[f"triton.{name}"]
    assert entry.alias is None and entry.justknob is None, name
    return ConfigEntry(vars(entry), _UNSET_SENTINEL)


def _reads_addresses_right(address_of: Function) -> bool:
    """Prove on probe tensors that the engine reads `data_ptr()`, and declines where that does more."""
    base = probes.zeros(8, dtype=torch.float64)
    plain = [base, base[3:], base[8:], base.view(torch.uint8)[5:], torch.nn.Parameter(base[1:])]
    overwritten, released, shared = (probes.zeros(2) for _ in range(3))
    torch._C._set_storage_data_ptr_access_error_msg(overwritten.untyped_storage()._cdata, "a probe")
    torch._C._set_storage_access_error_msg(released, "a probe")
    guarded = [overwritten, released, shared._lazy_clone()]
    return all(address_of(it) == it.data_ptr() for it in plain) and not any(map(address_of, guarded))


def connect() -> object:
    """The engine's view of the trees. It must be made where no mode is active."""
    is_recent = survey.release() >= 16
    node = stock.CUDAGraphNode
    description = Trees(
        chooser_code=target_of(manifest.TREE_FUNCTION_CHOSEN),
        describe_function=functools.partial(_unless_it_fails, _function),
        describe_recording=functools.partial(_unless_it_fails, _recording),
        classes=_CLASSES,
        are_classes_stock=_are_classes_stock,
        extras=tuple(map(_setting, _EXTRAS)),
        capture_sizes=_setting("cudagraph_capture_sizes"),
        rerecord_limit=_setting("cudagraph_unexpected_rerecord_limit"),
        logs_mismatches=functools.partial(stock.log.isEnabledFor, logging.DEBUG),
        step_box=stock.MarkStepBox,
        generation_tracker=stock.GenerationTracker,
        idle=stock.ExecutionState.NONE,
        executing=stock.ExecutionState.EXECUTION,
        forward=stock.CompilationMode.FORWARD,
        backward=stock.CompilationMode.BACKWARD,
        alignment=utils.ALIGNMENT,
        checks_after_copying=is_recent,
        detaches_outputs=is_recent,
        refuse_live_input=lambda: _refuse_live_input(node.run if is_recent else node.check_invariants),
        rebuild_output=_rebuild_output,
        copy_all=torch._C._VariableFunctions._foreach_copy_,
        storage_use_count=torch._C._storage_Use_Count,
        tensor_class=torch.Tensor,
        parameter_class=torch.nn.Parameter,
    )
    trees = _core.trees(description)
    if not _reads_addresses_right(trees):
        raise LookupError("this build of PyTorch has an unknown layout of storages")
    return trees


def plan_tree_call(trees: object, run: Function) -> Function:
    """A function to use in place of one that `cudagraphify` has returned."""
    native = _core.tree_call(TreeCall(trees, run, closures.variables(run).get("thread_local")))

    def replay(new_inputs: list[Any]) -> Any:
        return native(new_inputs)

    eval_frame.skip_code(replay.__code__)  # it outlives `disable()`
    _core.skip_trampoline(replay)
    return functools.update_wrapper(replay, run)
