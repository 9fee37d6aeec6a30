"""What a profile says of the cache on disk."""

import pytest

torch = pytest.importorskip("torch")

import tripguard
from tripguard._dynamo.saving import context

pytestmark = pytest.mark.skipif(torch.__version__ < "2.14", reason="the cache on disk needs PyTorch 2.14")


def shifted(x):
    return x + 1


def test_a_profile_keeps_the_counts_of_a_dropped_entry_and_not_the_entry(profiler, tmp_path):
    tripguard.enable(cache=tmp_path / "cache")
    for _ in range(2):
        step = torch.compile(shifted, backend="aot_eager")
        for _ in range(5):
            step(torch.ones(2))
        torch.compiler.reset()
        context.used.__init__()  # as in a new process
    (function,) = profiler.report()["functions"]
    assert (len(function["compiles"]), len(function["loads"]), function["calls"]) == (1, 1, 10)
    assert not any(account.live for account in profiler._accounts.values())
