"""Reports say what was done, and advise nothing that is no longer needed."""

import time

import pytest
import torch

import tripguard
from tripguard._collectors import observers
from tripguard._collectors.profiling import Profiler
from tripguard._reports import profile_wording, remedies, wording
from tripguard._reports.advice import ADVICE

from .test_generalising import Counting
from .test_sharing import X, layers


def count_steps(calls, **options):
    step = torch.compile(Counting(lambda it, x: x * it.steps), backend="aot_eager", **options)
    for _ in range(calls):
        step(X)


def test_explain_names_a_generalised_source_and_stops_advising(tally):
    count_steps(4)
    assert ADVICE["counter"] in str(tripguard.explain())
    torch.compiler.reset()
    count_steps(12)
    text, last = str(tripguard.explain()), tripguard.explain()[-1]
    assert (last.outcome, last.shared, last.generalised) == ("compiled", False, ("self.steps",))
    assert "not recompiled for each value of self.steps" in text and ADVICE["counter"] not in text


def test_explain_says_that_a_graph_is_shared(tally):
    blocks, slots = layers(2)
    [torch.compile(it, backend="aot_eager")(X, slots) for it in blocks]
    (record,) = tripguard.explain()
    assert record.shared and [(it.source, it.advice) for it in record.changes] == [("self.index", "")]
    assert "share their code" in str(tripguard.explain())


@pytest.fixture
def profiler(tally):
    observers.add(profiler := Profiler(time.time(), lambda: None))
    yield profiler
    observers.observers.clear()
    tripguard._core.set_profile(False)


def test_a_profile_advises_only_what_is_left(profiler, monkeypatch):
    monkeypatch.setattr(remedies, "LEAST_EASED_SECONDS", 1e9)
    blocks, slots = layers(10)
    count_steps(12)
    [torch.compile(it, backend="aot_eager")(X, slots) for it in blocks]
    report = profiler.report()
    text = wording.plain(row for it in report["functions"] for row in profile_wording.findings(it))
    assert "9 recompiles took the code of an equal graph" in text and "each value of self.steps" in text
    assert not report["advice"]

    # If they are slow, the compiles before a value is generalised are worth removing. A layer's trace is not.
    monkeypatch.setattr(remedies, "LEAST_EASED_SECONDS", 0.0)
    (advice,) = profiler.report()["advice"]
    assert (advice["calls"], advice["remedy"]) == (8, ADVICE["counter"])
    assert "self.steps" in advice["problem"] and "no longer guarded" in advice["problem"]


def test_advice_stays_for_a_change_that_was_not_generalised(tally):
    model = Counting(lambda it, x: x.to(it.like.dtype) * it.steps)
    step = torch.compile(model, backend="eager")
    for model.like in [X.clone()] * 8 + [X.double()]:
        step(X)
    last = tripguard.explain()[-1]
    assert last.generalised == ("self.steps",)
    assert {it.source: bool(it.advice) for it in last.changes} == {
        "self.steps": False,
        "self.like.dtype": True,
    }


def test_a_profile_still_advises_where_nothing_could_be_done(profiler):
    count_steps(30, dynamic=False)
    assert [it["kind"] for it in profiler.report()["advice"]] == ["limit"]
