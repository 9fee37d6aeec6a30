"""A few generated programs, with restarts. `python -m programs.restarts` plays many."""

import pytest

import tripguard
from programs.generator import generate
from programs.restarts import faults
from tripguard._engine.builder import Built

pytestmark = pytest.mark.filterwarnings("ignore")


def test_programs_are_right_across_restarts(job):
    before = tripguard.stats().loaded_entries
    assert [it for seed in range(3) for it in faults(generate(seed, 30), seed)] == []
    assert tripguard.stats().loaded_entries > before


def test_the_comparison_sees_an_entry_that_is_loaded_unchecked(job, monkeypatch):
    monkeypatch.setattr(Built, "failures", lambda *_, **__: [])
    assert any(list(faults(generate(seed, 30), seed)) for seed in (1, 2, 4, 5))
