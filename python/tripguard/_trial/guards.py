"""Builds each of PyTorch's guards alone, with the engine's beside it, and asks both about the same values."""

import reprlib
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import guards as dynamo_guards

import tripguard
from tripguard import _core, _plugin
from tripguard._dynamo.hooks.patches import name_of
from tripguard._dynamo.lowering import recording
from tripguard._dynamo.lowering.draft import Draft
from tripguard._dynamo.runtime.entries import passes_stock_tree
from tripguard._trial.cases import Case, Pair, all_cases


def _answers(case: Case, is_on: Any) -> Iterator[tuple[str, bool, set[bool]]]:
    """For each value in each context: a description, stock's answer, and those of the engine."""
    root = dynamo_guards.RootGuardManager()
    builder = types.SimpleNamespace(guard_manager=types.SimpleNamespace(root=root))
    with recording.record(lambda _: False) as recorded:
        recorded.draft = draft = Draft(builder, is_on)
        case.build(Pair(root, case.values[0]))
    if draft.problem:
        raise RuntimeError(draft.problem)
    entry = _core.Entry(draft.tree.build().tree)
    for name, context in case.contexts.items():
        for number, value in enumerate(case.values):
            variables = {"x": value}
            with context():
                stocks = passes_stock_tree(root, variables)
                ours = {entry.check(variables) for _ in range(3)}  # the last may come from a witness
            shown = f"tensor {number}" if isinstance(value, torch.Tensor) else reprlib.repr(value)
            yield f"{shown}{name and ' under '}{name}", stocks, ours


def answers() -> Iterator[tuple[Case, str, bool, set[bool]]]:
    tripguard.enable(strict=False)
    attached = _plugin.attachment()
    if attached is None or not attached.is_on("engine"):
        raise RuntimeError(f"the engine is off there: {attached and attached.why_off('engine')}")
    # An entry that uses a method which differs from the manifest is left to PyTorch anyway.
    differing = set(map(name_of, attached.survey.problems))
    for case in all_cases():
        owner = dynamo_guards if case.method.startswith("install_") else dynamo_guards.RootGuardManager
        exists = hasattr(owner, case.method) or hasattr(dynamo_guards.DictGuardManager, case.method)
        if exists and case.method not in differing:
            yield from ((case, *it) for it in _answers(case, attached.is_on))


def disagreements() -> Iterator[str]:
    for case, shown, stocks, ours in answers():
        if ours != {stocks}:
            yield f"only PyTorch's guard {'passes' if stocks else 'fails'} for {shown} ({case.method})"
