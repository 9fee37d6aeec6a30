"""How far past stock's limit a function goes, and that the user's own limits keep their meaning."""

import pytest
import torch
from torch._dynamo import config, convert_frame, exc

import tripguard

from .test_generalising import counting
from .test_sharing import X, again, layers


def names(count, rounds=1):
    """Each name takes an entry, and all have one graph."""
    return lambda compile: [compile(again(torch.sin))(str(it), X) for it in [*range(count)] * rounds]


@pytest.fixture
def bound(tally, monkeypatch):
    from tripguard._dynamo.recompiles import limits

    monkeypatch.setattr(limits, "MOST_USED_ONCE", 12)
    return 12


def test_values_that_never_come_back_are_given_up_on(play, bound, monkeypatch):
    warnings = []
    monkeypatch.setattr(convert_frame.log, "warning", lambda text, *parts: warnings.append(text % parts))
    tally = play(names(30))
    assert (tally.entries, tally.eager_calls) == (1 + bound, 29 - bound)
    assert ["hit config.recompile_limit" in it for it in warnings] == [True]
    assert tripguard.explain()[-1].outcome == "eager"


def test_values_that_come_back_are_not(play, bound):
    def job(compile):
        step = compile(again(torch.sin))
        return [step(str(it // 2), X) for it in range(40)]

    assert play(job).eager_calls == 0


def test_layers_are_not(play, bound):
    def job(compile):
        blocks, slots = layers(20)
        return [compile(it)(X, slots).detach() for it in blocks]

    assert play(job).eager_calls == 0


def test_only_backend_compiles_count(play):
    """The eighth graph is the last, and all who need it still get it."""

    def job(compile):
        step = compile(lambda name, x, function: function(x) if f"{name:>2}" else None)
        functions = torch.sin, torch.cos, torch.tan, torch.exp, torch.abs, torch.neg, torch.tanh, torch.relu
        functions += (torch.sigmoid,)
        return [step(name, X, function) for function in functions for name in "ab"]

    tally = play(job)
    assert (tally.compiles, tally.shared_graphs, tally.eager_calls) == (8, 8, 2)


def test_a_limit_that_the_user_has_set_bounds_the_backend(play):
    with config.patch(recompile_limit=3):
        tally = play(counting(lambda it, x: x * it.steps, calls=6))
    assert (tally.compiles, tally.eager_calls) == (3, 3)


def test_so_does_one_that_is_given_to_compile(play):
    tally = play(counting(lambda it, x: x * it.steps, calls=6), recompile_limit=3)
    assert (tally.compiles, tally.eager_calls) == (3, 3)


def test_an_accumulated_limit_that_the_user_has_set_bounds_all_entries(play):
    with config.patch(accumulated_recompile_limit=10):
        tally = play(names(12))
    assert (tally.entries, tally.eager_calls) == (10, 2)


@pytest.mark.slow
def test_the_budget_of_shared_entries(play):
    def job(compile):
        step = compile(again(torch.sin))
        return [step(str(it // 2), X) for it in range(520)]

    tally = play(job)
    assert (tally.shared_graphs, tally.eager_calls) == (256, 6)


def test_fullgraph_raises_at_the_limit_as_on_stock(tally):
    step = torch.compile(lambda x, name: x * len(name), backend="aot_eager", fullgraph=True)
    with pytest.raises(exc.FailOnRecompileLimitHit):
        for size in range(9):
            step(X, "a" * size)
    assert (size, tally.compiles) == (8, 8)


def test_an_error_past_the_limit_is_raised_by_eager_code(tally):
    step = torch.compile(again(lambda x: x @ x.T.sin()), backend="aot_eager")
    for number in range(10):
        step(str(number), X)
    with pytest.raises(RuntimeError) as raised:
        step("a", torch.ones(2, 3, 4))
    assert type(raised.value) is RuntimeError


@pytest.mark.parametrize(
    ("ban", "error"),
    [
        (lambda: config.patch(error_on_recompile=True), exc.RecompileError),
        (lambda: torch.compiler.set_stance("fail_on_recompile"), RuntimeError),
        (tripguard.no_recompiles, tripguard.RecompileError),
    ],
)
@pytest.mark.parametrize("before", [1, 10])
def test_bans_cover_entries_that_would_share(tally, ban, error, before):
    step = torch.compile(again(torch.sin), backend="aot_eager")
    for number in range(before):
        step(str(number), X)
    with pytest.raises(error), ban():
        step("a", X)
    assert tally.entries == before


def test_strict_false_keeps_stocks_limit(play):
    tripguard.enable(strict=False)
    tally = play(names(10))
    assert (tally.compiles, tally.eager_calls) == (8, 2)
