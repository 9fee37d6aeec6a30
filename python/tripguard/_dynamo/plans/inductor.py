"""Plans the call of the code that a backend has made for one graph."""

from collections.abc import Mapping
from typing import Any

import torch
from torch._dynamo import utils

from tripguard import _core
from tripguard._dynamo.hooks import closures, manifest
from tripguard._dynamo.hooks.patches import target_of
from tripguard._dynamo.plans.descriptions import Function, InductorCall
from tripguard._dynamo.plans.partitions import with_short_opening
from tripguard._dynamo.plans.size_checks import Layout, without_proven_checks


def is_wrapper(function: Any) -> bool:
    """Whether this is one of AOTAutograd's functions, and not the backend's."""
    return "_aot_autograd" in getattr(getattr(function, "__code__", None), "co_filename", "")


def _lean(call: Any, source: str, layouts: Mapping[int, Layout | None]) -> Function:
    if closures.runs(call, manifest.INPUTS_ALIGNED):
        return closures.replacing(call, "model", _lean(closures.variables(call)["model"], source, layouts))
    if (shorter := with_short_opening(call, source)) is not call:  # the partitions make their own checks
        return shorter  # type: ignore[no-any-return]
    return without_proven_checks(call, source, layouts) if layouts else call  # type: ignore[no-any-return]


def plan_call(graph: Any, layouts: Mapping[int, Layout | None]) -> Function:
    """A faster boxed function that does what the boxed `graph` does. `graph` must have run once."""
    if type(graph) is manifest.SERIALIZABLE_CALL.owner():
        graph = graph.compiled_fn
    if type(graph) is not manifest.INDUCTOR_CALL.owner():
        return graph  # type: ignore[no-any-return]
    from torch._inductor.runtime.autotune_cache import AutotuneCacheBundler

    stock_call = target_of(manifest.INDUCTOR_CALL)
    is_patched = stock_call.__code__.co_filename != torch._inductor.output_code.__file__
    is_tuning = AutotuneCacheBundler.has_active_compile(graph._compile_context)
    if is_patched or is_tuning or getattr(graph, "_always_enter_call_range", False):
        return _core.unplanned(graph)
    generated = graph.current_callable
    run = _lean(generated, graph.source_code, layouts)
    debug = vars(torch._inductor.debug)
    return _core.inductor_call(
        InductorCall(graph, stock_call, generated, run, debug, utils._metrics_context_tls)
    )
