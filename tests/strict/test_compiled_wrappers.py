"""Hooks on the wrapper that `torch.compile` returns, where other compiled code calls it."""

import pytest

torch = pytest.importorskip("torch")


def test_a_hook_runs_for_as_long_as_it_is_registered(enabled):
    x, inner = torch.ones(2), torch.compile(torch.nn.Tanh(), backend="eager")
    outer = torch.compile(lambda x: inner(x + 1) * 2, backend="eager")
    with inner.register_forward_pre_hook(lambda module, args: (-args[0],)):
        torch.testing.assert_close(outer(x), (-x - 1).tanh() * 2)
    torch.testing.assert_close(outer(x), (x + 1).tanh() * 2)
