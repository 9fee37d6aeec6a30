"""Frames that resume after a graph break, and the bytecode that leads to them."""

import dis
import weakref

import pytest
import torch
from dynamo_helpers import Since, sample, warm

import tripguard
from tripguard._dynamo.hooks import survey
from tripguard._dynamo.runtime import entries

pytestmark = pytest.mark.skipif(survey.release() < 13, reason="this release resumes through PyTorch's lookup")

SETTINGS = {"gain": 2}


@torch.compiler.disable
def eagerly(*values, **named):
    return [*values, *named.values()]


def plain(x):
    x = x.sin()
    torch._dynamo.graph_break()
    x = x * SETTINGS["gain"]
    torch._dynamo.graph_break()
    return x.cos()


def with_a_closure(x):
    shift = x.cos()
    torch._dynamo.graph_break()
    # If `x` were a cell too, stock would give up on this frame with PyTorch 2.14 and Python 3.13.
    x = (lambda y: y * SETTINGS["gain"] + shift)(x)
    torch._dynamo.graph_break()
    return x - shift


def with_lists_on_the_stack(x):
    shared = [x + 1]
    result = [shared, x * 2, eagerly(shared, x.sin(), key=[shared, 3]), shared]
    result[2][0].append(x * SETTINGS["gain"])
    return [eagerly(*result), result[0] is result[3] is result[2][0] is result[2][2][0]]


def in_a_block(x):
    with torch.no_grad():
        x = x.sin()
        torch._dynamo.graph_break()
        x = x * SETTINGS["gain"]
    return x + 1 if x.sum() > 0 else x - 1


@pytest.mark.parametrize("function", [plain, with_a_closure, with_lists_on_the_stack, in_a_block])
@pytest.mark.parametrize("verify", [False, True])
def test_each_frame_is_looked_up_directly_and_still_guarded(stock, backend, monkeypatch, function, verify):
    tripguard.enable(verify=verify)
    compiled = torch.compile(function, backend=backend)
    for gain in (2, 3, 2):
        monkeypatch.setitem(SETTINGS, "gain", gain)
        torch.testing.assert_close(compiled(sample()), function(sample()))
        warm(compiled, sample())
        since, graphs = Since(), backend.graphs
        torch.testing.assert_close(compiled(sample()), function(sample()))
        assert since.direct_resumes == since.checks - 1 > 0
        assert backend.graphs == graphs


def test_each_wrapper_resumes_into_its_own_backend(enabled, backend):
    other = type(backend)()
    first, second = torch.compile(plain, backend=backend), torch.compile(plain, backend=other)
    for compiled, own, idle in [(first, backend, other), (second, other, backend)] * 4:
        own.ran.clear(), idle.ran.clear()
        compiled(sample())
        assert (own.ran, idle.ran) == ([0, 1, 2], [])


def test_the_bytecode_builds_only_the_lists_that_it_passes_on(enabled):
    torch.compile(plain, backend="eager")(sample())
    (entry,) = entries.live_entries(plain.__code__)
    assert [it.opname for it in dis.get_instructions(entry.code)].count("BUILD_LIST") == 3


@pytest.mark.parametrize("is_enabled", [False, True])
def test_an_argument_of_the_breaking_call_is_freed_before_the_frame_resumes(stock, is_enabled):
    references, alive = [], []
    note = torch.compiler.disable(lambda it: references.append(weakref.ref(it)))
    look = torch.compiler.disable(lambda: alive.append(references[-1]() is not None))

    def function(x):
        note(x + 1)
        look()
        return x

    if is_enabled:
        tripguard.enable()
    warm(torch.compile(function, backend="eager"), sample())
    assert alive == [False] * 6


def test_a_temporary_is_freed_when_the_breaking_call_raises(enabled):
    references = []

    def noting(graph, _inputs):
        def run(*inputs):
            results = graph(*inputs)
            references[:] = map(weakref.ref, results)
            return results

        return run

    @torch.compiler.disable
    def fail(x):
        raise MemoryError

    compiled = torch.compile(lambda x: torch.add(x * 2, fail(x + 1)), backend=noting)
    for _ in range(6):
        with pytest.raises(MemoryError) as caught:
            compiled(torch.ones(1) * 3)
        assert caught.tb and [it().item() for it in references if it() is not None] == [4]


def test_the_code_can_be_hashed_as_tracers_do(enabled):
    def function(x, log):
        log.append(x + 1)

    torch.compile(function, backend="eager")(sample(), [])
    assert {it.code for it in entries.live_entries(function.__code__)}
