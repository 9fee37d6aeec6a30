"""A few tensor programs. `python -m programs.tensor_player` plays many."""

import pytest

pytest.importorskip("torch")

from tripguard import _core
from tripguard._dynamo.hooks import survey
from tripguard._dynamo.plans import planner

from .tensor_player import faults
from .tensor_programs import BACKWARDS, SURROUNDINGS, Program, Scene, generate

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(survey.release() < 13, reason="there are no plans for this release"),
]

BUSY = """
def target(x, given, weight, state):
    state.add_(1)
    given.mul_(2)
    y = probe((x @ weight).sin(), "first") * given
    return [y.sum(), y.t(), y[0], x[1:], given, y.argmax()]
"""


def busy(scenes):
    return Program(BUSY, False, scenes)


def assert_as_on_stock(program, backend):
    planned = _core.counters()["planned_graphs"]
    assert list(faults(program, backend))[:1] == []
    assert _core.counters()["planned_graphs"] > planned


@pytest.mark.parametrize("seed", range(5))
def test_a_program_is_observed_as_on_stock(seed):
    assert_as_on_stock(generate(seed, 4), "aot_eager")


def test_in_each_of_the_surroundings():
    assert_as_on_stock(busy([Scene(it, "sum", True) for it in dict.fromkeys(SURROUNDINGS)]), "aot_eager")


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_with_each_kind_of_backward_pass(backend):
    scenes = [Scene("plain", it, True) for it in dict.fromkeys(BACKWARDS)]
    assert_as_on_stock(
        busy([*scenes, Scene("no_grad", "none", False), Scene("profiler", "sum", True)]), backend
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5, 10))
def test_a_program_under_inductor(seed):
    assert_as_on_stock(generate(seed, 3), "inductor")


@pytest.mark.parametrize("field", ["written", "outputs"])
def test_the_comparison_sees_a_plan_that_leaves_work_out(field, monkeypatch):
    describe = planner._graph_plan
    monkeypatch.setattr(planner, "_graph_plan", lambda *it: describe(*it)._replace(**{field: ()}))
    program = Program(BUSY.replace("state.add_(1)", "x.add_(1)"), False, [Scene("no_grad", "none", False)])
    assert next(faults(program, "inductor"), None)
