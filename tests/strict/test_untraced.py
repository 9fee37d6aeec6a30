"""What only the backend sees: caches, reports and lifetimes. The cases are in `mutations`."""

import gc
import types
import weakref
from unittest import mock

import pytest

import tripguard

torch = pytest.importorskip("torch")

import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache
from torch.nn.attention import SDPBackend, sdpa_kernel

X = torch.linspace(-1, 1, 4)


def rectified(x):
    return F.relu(x)


def changes():
    return [(it.source, it.before, it.after) for it in tripguard.explain()[-1].changes]


def test_the_guards_and_the_result_hold_when_the_backends_cache_hits(enabled):
    with fresh_cache():
        for expected_hits in (0, 2):
            torch._dynamo.reset()
            hits, compiled = counters["aot_autograd"]["autograd_cache_hit"], torch.compile(rectified)
            assert torch.equal(compiled(X), X.relu())
            with mock.patch.object(torch, "relu", lambda x: x * 2):
                assert torch.equal(compiled(X), X * 2)
            assert counters["aot_autograd"]["autograd_cache_hit"] - hits == expected_hits


def test_a_graph_that_runs_live_needs_no_guard_on_what_it_calls(enabled):
    compiled = torch.compile(rectified, backend="eager")
    compiled(X)
    with mock.patch.object(torch, "relu", torch.sin), tripguard.no_recompiles():
        assert torch.equal(compiled(X), X.sin())


def test_explain_names_the_patched_function_and_the_setting(enabled):
    def attend(x):
        return F.scaled_dot_product_attention(*[F.relu(x).view(1, 1, 2, 2)] * 3)

    compiled = torch.compile(attend, backend="aot_eager")
    compiled(X)
    with mock.patch.object(torch, "relu", torch.sin):
        compiled(X)
    assert [source for source, *_ in changes()] == ["torch.relu"]
    with sdpa_kernel(SDPBackend.MATH):
        compiled(X)
    assert changes() == [("torch.backends.cuda.flash_sdp_enabled()", "True", "False")]


def test_the_guards_can_be_waived(enabled):
    with tripguard.relax(guard="UNTRACED_CODE"):
        (compiled := torch.compile(rectified, backend="aot_eager"))(X)
    with mock.patch.object(torch, "relu", torch.sin):
        assert torch.equal(compiled(X), X.relu())


def test_the_guards_keep_nothing_of_the_functions_alive(enabled):
    class Settings:
        gain = 2

    holder = types.SimpleNamespace(settings=Settings())
    scaled = torch.compiler.allow_in_graph(lambda x: x * holder.settings.gain)
    compiled = torch.compile(lambda x: scaled(x), backend="aot_eager")
    compiled(X)
    old, holder.settings = weakref.ref(holder.settings), Settings()
    gc.collect()
    assert old() is None
    with tripguard.no_recompiles():
        assert torch.equal(compiled(X), X * 2)
