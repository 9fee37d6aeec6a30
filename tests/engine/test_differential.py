"""Witnesses agree with the plain evaluator on random graphs, guards and changes."""

import pytest

from tripguard import _core

from .changes import CHANGES
from .support import LONG_STEPS, Counting, assert_noticed_when_blind
from .trials import Trial, run_machine, run_steps


def test_state_machine():
    run_machine(Trial, examples=max(25, LONG_STEPS // 5000))


def test_seeded_run():
    counted = Counting()
    tally = run_steps(Trial, max(20_000, LONG_STEPS))
    print(f"\n{tally['steps']} steps, {tally['steps on a passing tree']} of them on a passing tree")
    # The run must have tested something: witnesses were in use, and each change has made a guard fail.
    assert counted.scans > tally["steps"] / 2
    assert counted.invalidations.keys() == {"dict", "type", "object"}
    assert {name for name in CHANGES if not tally[name]} <= {"garbage_collected"}


def test_stress_mode_arms_on_every_check():
    _core.set_stress(True)
    counted = Counting()
    tally = run_steps(Trial, max(1000, LONG_STEPS // 100))
    assert counted.armings > tally["steps"] / 2
    assert counted.fast_checks < counted.checks / 10


@pytest.mark.parametrize("cause", ["dict", "type", "object"])
def test_the_run_fails_when_witnesses_are_blind_to(cause):
    assert_noticed_when_blind(cause, "trials", "Trial")
