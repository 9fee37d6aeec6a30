"""What code inside or around a compiled call can see of it is what it sees on stock."""

import cProfile
import inspect
import pstats

import pytest
import torch
from dynamo_helpers import Since, sample, warm

import tripguard


@pytest.fixture
def plain(stock):
    """Not verified, since that turns some shortcuts off."""
    tripguard.enable()


def showing(look, seen):
    """A backend whose graphs note what `look` gives while they run, as a custom operator could."""
    return lambda graph, _inputs: lambda *inputs: (seen.append(look()), graph(*inputs))[1]


def my_step(x):
    return x + 1


def test_a_profiler_sees_the_function(plain):
    step = torch.compile(my_step, backend="aot_eager")
    warm(step, sample())
    with cProfile.Profile() as profile:
        warm(step, sample())
    rows = pstats.Stats(profile).stats.items()
    assert [counts[0] for (_, _, name), counts in rows if name == "my_step"] == [6]


def test_the_function_is_on_the_stack_while_its_graph_runs(stock):
    def look():
        return [(it.lineno, it.filename) for it in inspect.stack(0) if it.function == "my_step"]

    def play():
        torch.compiler.reset()
        warm(torch.compile(my_step, backend=showing(look, seen := [])), sample())
        return seen

    expected = play()
    tripguard.enable()
    since = Since()
    assert play() == expected
    assert len(expected[-1]) == 1 and since.direct_calls


@pytest.mark.parametrize("dynamic", [True, False])
@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_graph_runs_under_the_dynamic_setting(stock, dynamic, fullgraph):
    config = torch._dynamo.config

    def look():
        return config.assume_static_by_default, config.automatic_dynamic_shapes

    def play():
        torch.compiler.reset()
        backend = showing(look, seen := [])
        warm(torch.compile(my_step, backend=backend, dynamic=dynamic, fullgraph=fullgraph), sample())
        return seen, look()

    expected = play()
    tripguard.enable()
    since = Since()
    assert play() == expected
    assert expected[0][-1] != expected[1] and since.direct_calls
