"""A few generated programs, with restarts. `python -m programs.restarts` plays many."""

import pytest

import tripguard
from integration.harness import python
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
    monkeypatch.setattr("tripguard._dynamo.saving.index.probe_of", lambda *_: [])  # it would pass them over
    assert any(list(faults(generate(seed, 30), seed)) for seed in (1, 2, 4, 5))


@pytest.mark.parametrize("model", [[], pytest.param(["llama"], marks=pytest.mark.slow)], ids=" ".join)
def test_blind_changes_between_two_starts(job, model):
    if model:
        pytest.importorskip("transformers")
    said = python("-m", "programs.edited_restarts", "--programs", "2", "--changes", "12", *model)
    assert (
        "another result, without saved entries" in said and "no change: the same result, with saved" in said
    )
