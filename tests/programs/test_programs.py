"""A few generated programs. `python -m programs.player` plays many."""

import pytest

pytest.importorskip("torch")

from tripguard._dynamo.variants import strict_misses

from .generator import Program, Step, generate
from .player import faults

pytestmark = pytest.mark.filterwarnings("ignore")

CALL = Step("call", "plain")
HOOKED_FOR_ONE_STEP = Program(
    "def target(x):\n    for layer in layers:\n        x = layer(x).tanh()\n    return x",
    fullgraph=False,
    steps=[CALL, Step("change", "layers[1].register_forward_hook(breaking)"), CALL, Step("undo"), CALL],
    overlaps=False,
)


@pytest.mark.parametrize("seed", range(8))
def test_a_program_is_right_and_no_worse_off_than_on_stock(seed):
    assert list(faults(generate(seed, 50), ("verified", "plain")[seed % 2])) == []


def test_the_comparison_sees_stale_code():
    assert "eager gives" in next(faults(HOOKED_FOR_ONE_STEP, "stock"))


def test_the_comparison_sees_lasting_damage(monkeypatch):
    assert list(faults(HOOKED_FOR_ONE_STEP)) == []
    monkeypatch.setattr(strict_misses, "find", lambda frame, backend: None)
    assert list(faults(HOOKED_FOR_ONE_STEP)) != []
