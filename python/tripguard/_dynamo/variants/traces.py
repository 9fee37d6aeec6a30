"""Finishes the trace of a variant, so that its entry serves only while the change that called for it lasts.

The trace's own guards do not see to that: if the change breaks the graph, the trace ends before it guards
the change. And where tracing fails, Dynamo would mark the function as one to skip for good. The variant then
gets the function's own bytecode instead, with the guards that were gathered up to the failure.
"""

from collections.abc import Callable
from typing import Any

from torch._dynamo import eval_frame, exc
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard

from tripguard._dynamo.hooks import manifest, survey
from tripguard._dynamo.hooks.patches import Patches, first_line
from tripguard._dynamo.variants import budget


def _guard_for(conditions: list[Callable[[dict[str, Any]], bool]]) -> Any:
    def VARIANT(builder: Any, guard: Any) -> None:
        text = survey.explanation(["the change that Tripguard compiled this variant for is in force"], None)
        for condition in conditions:
            builder.guard_manager.root.add_lambda_guard(condition, *text)

    return Guard(GlobalStateSource(), VARIANT)


def _run_eagerly(translator: Any, attempt: budget.Attempt, error: Exception) -> None:
    attempt.runs_eagerly = True
    # Any other error is the program's own, and eager code is about to raise it.
    if translator.one_graph or isinstance(error, exc.BackendCompilerFailed):
        attempt.hidden_error = first_line(error)
    translator.output.output_instructions = list(translator.instructions)
    vars(translator.output).pop("_tripguard_order", None)


def _as_variant(original: Any, translator: Any) -> None:
    attempt, is_saved = budget.current_variant(), translator.output.package is not None
    if attempt is None or is_saved or translator.f_code is not attempt.frame.f_code:
        original(translator)
        return
    try:
        original(translator)
    except exc.RestartAnalysis:
        raise
    except Exception as error:
        _run_eagerly(translator, attempt, error)
    attempt.is_unrelated = not (attempt.cause or attempt.runs_eagerly) and (
        attempt.is_unrelated or _is_whole(translator)
    )
    if not attempt.is_unrelated:
        attempt.conditions = [budget.is_below_a_variant]
        if attempt.cause:  # the compile may have ended one, as by filling a `cached_property` again
            attempt.conditions = [it for it in attempt.cause.conditions() if it(attempt.frame.f_locals)]
        translator.output.guards.add(_guard_for(attempt.conditions))


def _is_whole(translator: Any) -> bool:
    """Whether the trace has guarded all that it met, and so may serve any caller.

    A piece of the variant's own function must also have static shapes, or it would take calls from stock's.
    """
    output = translator.output
    is_compiled_itself = translator.f_code in eval_frame.always_optimize_code_objects
    return not output.compile_subgraph_reason.graph_break and (
        is_compiled_itself or not output.shape_env.var_to_range
    )


def install(patches: Patches) -> None:
    patches.around(manifest.FRAME_TRACED, _as_variant)
