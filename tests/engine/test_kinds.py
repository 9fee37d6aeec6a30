"""The table of kinds matches the engine, and each kind in it goes through the random trials."""

import collections
import random

import pytest

from tripguard import _core
from tripguard._engine import guards
from tripguard._engine.kinds import GuardKind, RelationKind, StepKind

from .support import LONG_STEPS, SEED, Subject
from .trials import run_steps


def test_the_table_declares_just_the_kinds_that_the_engine_has():
    for table, family in ((StepKind.table, _core.Step), (GuardKind.table, _core.Guard)):
        assert set(table) ^ set(family.kinds()) == set(), "these are on one side only: is the engine rebuilt?"
    assert set(RelationKind.table) == {it for it in vars(_core.Relation) if it[0] != "_"} - {"operands"}


every_kind = pytest.mark.parametrize(
    "kind",
    [*StepKind.table.values(), *GuardKind.table.values()],
    ids=lambda it: f"{it.__module__.rpartition('.')[2]}.{it.name}",
)


@every_kind
def test_witnesses_agree_with_the_plain_evaluator_on(kind):
    pytest.importorskip("torch")
    from .generated import trial_of

    uses = collections.Counter()
    run_steps(trial_of(kind, uses), max(300, LONG_STEPS // 200), until=lambda: uses[kind] >= 3)
    assert uses[kind] >= 3, "it fits none of the random values: see CANDIDATES and EXAMPLES in generated.py"


def missed_by(kind):
    """The kind stands alone here. In the random trials, a neighbour's evidence can cover for its own."""
    pytest.importorskip("torch")
    from .edits import missed_edits
    from .generated import add, fitting

    generator = random.Random(SEED)

    def alone(value):
        if made := next(filter(None, (fitting(kind, value, generator) for _ in range(8))), None):
            add((subject := Subject()).value, made)
            return subject
        return None

    return [it for _ in range(3) for it in missed_edits(alone)]


@every_kind
def test_a_witness_sees_each_edit_in_place_under(kind):
    assert missed_by(kind) == [], "`observe` leaves out a read that the verdict rests on"


def test_evidence_that_is_left_out_is_found():
    _core.set_blind(["dict"])
    try:
        assert "`it.clear()` on {'a': 1, 'x': 2}" in missed_by(guards.DictLength)
    finally:
        _core.set_blind([])
