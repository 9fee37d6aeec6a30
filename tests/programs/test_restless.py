"""A few generated programs whose values keep changing. `python -m programs.restless` plays many."""

import pytest

torch = pytest.importorskip("torch")

import tripguard

from .restless import PRELUDE, Program, faults, generate

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(torch.__version__ < "2.14", reason="sharing and generalising need PyTorch 2.14"),
]


def test_programs_are_right():
    for seed in range(4):
        assert (
            list(faults(generate(seed, 24), mode=("verified", "plain")[seed % 2], starts=1 + seed // 3)) == []
        )
    assert tripguard.stats().shared_graphs and tripguard.stats().generalised_sources


def test_the_comparison_sees_a_key_that_takes_an_int_for_a_float(monkeypatch):
    from tripguard._dynamo.recompiles.graph_keys import Keys

    layers = "model, log, table = [Layer(0, 1, 2), Layer(1, 1.0, 2)], [], {}"
    source = PRELUDE.replace("BODY", "        seen = (x > 0) * self.k") + layers
    program, of = Program(source, {"dynamic": False}, [(0, 2, ""), (1, 2, "")]), Keys.of
    assert list(faults(program)) == []
    monkeypatch.setattr(Keys, "of", lambda keys, it: it if type(it) in (int, float) else of(keys, it))
    assert "eager gives" in next(faults(program))
