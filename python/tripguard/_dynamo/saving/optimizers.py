"""Dynamo creates an optimizer's state while it traces the first step, and then guards that state."""

import contextlib
import inspect
from typing import Any

import torch
from torch._dynamo import mark_static_address
from torch.optim.optimizer import _get_capturable_supported_devices
from torch.utils._pytree import tree_leaves

from tripguard._dynamo.hooks import survey
from tripguard._objects import owners


def _is_pytorchs(code: Any) -> bool:
    return owners.of_file(code.co_filename) is owners.Owner.PYTORCH


def _initialise(optimizer: Any, group: dict[str, Any]) -> None:
    """On an accelerator, Dynamo has the state made as for a CUDA graph, with its counts on the device."""
    devices, before = _get_capturable_supported_devices(), group.get("capturable")
    is_new = all(it.device.type in devices and it not in optimizer.state for it in group["params"])
    if is_new and before is not None:
        group["capturable"] = True
    lists = len(inspect.signature(optimizer._init_group).parameters) - 1  # it appends to them
    with contextlib.suppress(Exception):  # the step itself will raise it
        optimizer._init_group(group, *([] for _ in range(lists)))
    if before is not None and survey.release() >= 15:  # until then Dynamo leaves it set
        group["capturable"] = before


def fill_in_state(frame: Any) -> None:
    """If this is the step of one of PyTorch's optimizers, do to the optimizer what a trace would."""
    code, variables = frame.f_code, frame.f_locals
    if code.co_name != "step" or "_init_group" not in code.co_names or variables.get("closure") is not None:
        return
    optimizer = variables.get("self")
    if not isinstance(optimizer, torch.optim.Optimizer):
        return
    if not _is_pytorchs(code) or not _is_pytorchs(inspect.unwrap(optimizer._init_group).__code__):
        return
    for parameter, state in optimizer.state.items():
        if isinstance(step := state.get("step"), torch.Tensor) and step.is_cpu:
            state["step"] = step.to(parameter.device)
    for group in optimizer.param_groups:
        _initialise(optimizer, group)
    for held in tree_leaves(
        [[it["params"] for it in optimizer.param_groups], list(optimizer.state.values())]
    ):
        if isinstance(held, torch.Tensor):
            mark_static_address(held, guard=True)
