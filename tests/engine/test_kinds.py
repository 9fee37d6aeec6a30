"""The table of kinds matches the engine, and each kind in it goes through the random trials."""

import collections

import pytest

from tripguard import _core
from tripguard._engine.kinds import GuardKind, RelationKind, StepKind

from .support import LONG_STEPS
from .trials import run_steps


def test_the_table_declares_just_the_kinds_that_the_engine_has():
    assert sorted(StepKind.table) == sorted(_core.Step.kinds())
    assert sorted(GuardKind.table) == sorted(_core.Guard.kinds())
    assert set(RelationKind.table) == {it for it in vars(_core.Relation) if it[0] != "_"} - {"operands"}


@pytest.mark.parametrize(
    "kind",
    [*StepKind.table.values(), *GuardKind.table.values()],
    ids=lambda it: f"{it.__module__[18:]}.{it.name}",
)
def test_witnesses_agree_with_the_plain_evaluator_on(kind):
    pytest.importorskip("torch")
    from .generated import trial_of

    uses = collections.Counter()
    run_steps(trial_of(kind, uses), max(300, LONG_STEPS // 200), until=lambda: uses[kind] >= 3)
    assert uses[kind] >= 3, "it fits none of the random values: see CANDIDATES and EXAMPLES in generated.py"
