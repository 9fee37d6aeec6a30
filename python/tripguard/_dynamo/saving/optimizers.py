"""Dynamo creates an optimizer's state while it traces the first step, and then guards that state."""

import contextlib
import inspect
from typing import Any

import torch


def fill_in_state(frame: Any) -> None:
    """If this is the step of one of PyTorch's optimizers, create the state that it is about to create."""
    code, variables = frame.f_code, frame.f_locals
    is_a_step = code.co_name == "step" and str(frame.f_globals.get("__name__")).startswith("torch.optim.")
    if not is_a_step or variables.get("closure") is not None or "_init_group" not in code.co_names:
        return
    optimizer = variables["self"]
    if isinstance(optimizer, torch.optim.Optimizer) and optimizer._init_group.__module__.startswith("torch."):
        lists = len(inspect.signature(optimizer._init_group).parameters) - 1  # it appends to them
        for group in optimizer.param_groups:
            with contextlib.suppress(Exception):  # the step itself will raise it
                optimizer._init_group(group, *([] for _ in range(lists)))
