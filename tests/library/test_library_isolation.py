"""What the library imports, and that it is right with no PyTorch, or one that it cannot read in place."""

import pathlib
import subprocess
import sys

import pytest

HERE = pathlib.Path(__file__).parent

USE = """
import sys, types, tripguard

@tripguard.specialize
def double(guards, x, state):
    env = tripguard.ShapeEnv()
    env.require(env.symbol("state.size") > 0)
    guards.type("x").thread_state().shapes(env).value(tripguard.Source.deterministic_algorithms())
    return lambda x, state: x * 2

def use(x):
    state = types.SimpleNamespace(size=2, x=x)
    pinned = tripguard.pin(state)
    for _ in range(4):
        double(x, state)
        assert pinned.holds()
    state.size = 0
    assert not pinned.holds() and double.why_miss(x, state)[0]
"""


def run(code):
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


def test_it_works_where_pytorch_cannot_be_imported():
    run(f"import sys; sys.modules['torch'] = sys.modules['numpy'] = None\n{USE}\nuse(1)")


def test_it_imports_neither_pytorch_nor_dynamo():
    pytest.importorskip("torch")
    run(f"""{USE}
use(1)
assert "torch" not in sys.modules and "numpy" not in sys.modules
import torch
with torch.inference_mode():
    use(torch.ones(2))
scope = {{"m": torch.nn.Linear(2, 2)}}
assert tripguard.Guards(scope).hooks("m").tensor("m.weight").data_ptr("m.bias").holds(scope)
assert tripguard.pin(scope["m"]).holds()
assert "torch._dynamo" not in sys.modules
""")


def test_it_is_right_without_a_proven_layout():
    pytest.importorskip("torch")
    files = [str(HERE / f"test_library_{it}.py") for it in ("guards", "pin")]
    run(f"""
import sys, pytest, torch
from tripguard import _core
from tripguard._torch import layout
for offsets in layout.LAYOUTS:
    offsets["rank"] += 16
layout.connect()
assert _core.inspect_tensor(torch.zeros(1)) is None
sys.exit(pytest.main([*{files}, "-q", "-x", "-p", "no:cacheprovider", "-k", "not language_model"]))
""")
