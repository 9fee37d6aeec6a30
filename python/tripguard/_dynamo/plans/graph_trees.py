"""Puts a plan in place of each function that PyTorch has wrapped for CUDA graph trees."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

from tripguard._dynamo.hooks import closures, manifest
from tripguard._dynamo.hooks.attachment import Attachment
from tripguard._dynamo.hooks.patches import Patches
from tripguard._stats import tally
from tripguard._torch import probes


@functools.cache
def _planner() -> Callable[[Any], Any]:
    trees = importlib.import_module("tripguard._dynamo.plans.trees")
    return functools.partial(trees.plan_tree_call, probes.run(trees.connect))


def _planned(attachment: Attachment, function: Any) -> Any:
    if not closures.runs(function, manifest.CUDA_GRAPH_CALL) or not attachment.is_on("graph_trees"):
        return function
    if not attachment.confirm("graph_trees"):
        tally.unknown_wrappers["graph_trees"] += 1
        return function
    return _planner()(function)


def _graph_finished(attachment: Attachment, _result: None, graph: Any, *_: object, **__: object) -> None:
    if manifest.TREES.owner_path not in sys.modules:
        return
    graph.current_callable = _planned(attachment, graph.current_callable)
    if (runner := getattr(graph, "compiled_fn_runner", None)) is not None:
        runner.partitions = [_planned(attachment, it) for it in runner.partitions]


def install(patches: Patches, attachment: Attachment) -> None:
    patches.after(manifest.INDUCTOR_GRAPH_FINISHED, functools.partial(_graph_finished, attachment))
