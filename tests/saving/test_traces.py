"""Loading ends where a trace would: with its sizes, its graph breaks and its effects on the program."""

import os
import random
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

import tripguard

pytestmark = pytest.mark.filterwarnings("error::tripguard.TripguardWarning")

GIVES_UP = """
    IS_LOUD = True

    def target(x):
        for _ in range(2):
            x = x.sin()
            if IS_LOUD:
                torch._dynamo.graph_break()
        return x
"""


def frames_shown_to_dynamo(run):
    before = counters["frames"]["total"]
    run()
    return counters["frames"]["total"] - before


@pytest.mark.parametrize("source", [GIVES_UP, "target = lambda x: x"], ids=["a break in a loop", "no work"])
def test_a_frame_that_dynamo_gave_up_on_is_not_traced_again(job, source):
    assert frames_shown_to_dynamo(lambda: job.run(source)) == 1
    eager_calls = job.eager_calls
    assert frames_shown_to_dynamo(lambda: job.run(source)) == 0
    assert job.eager_calls == eager_calls == 4


def test_it_is_compiled_once_the_cause_has_gone(job):
    assert job.run(GIVES_UP).run(GIVES_UP.replace("= True", "= False")).traced == 1


@pytest.mark.parametrize("call", ["x = helper(x)", "for _ in range(2): x = helper(x)"])
def test_a_function_that_is_no_longer_disabled_is_inlined(job, call):
    source = f"""
        helper = torch.compiler.disable(lambda x: x.sin())

        def target(x):
            x = x + 1
            {call}
            return x * 2
    """
    assert job.run(source).run(source).traced == 0
    job.run(source.replace("torch.compiler.disable", ""))
    assert (job.traced, job.loaded_entries, job.eager_calls) == (1, 0, 0)


def test_a_graph_break_does_not_outlast_its_cause(job):
    source = """
        IS_LOUD = True

        def inner(x):
            if IS_LOUD:
                torch._dynamo.graph_break()
            return x.cos()

        target = lambda x: inner(x + 1) * 2
    """
    assert job.run(source).run(source).traced == 0
    job.run(source.replace("= True", "= False"))
    assert (job.traced, job.loaded_entries) == (1, 0)


@pytest.mark.parametrize("argument", [torch.zeros, lambda size: size], ids=["a size", "a number"])
def test_entries_for_fixed_sizes_do_not_use_up_the_limit(job, argument):
    def serve(sizes):
        target = job.start("target = lambda x: x * torch.ones(1)").target
        compiled = torch.compile(target, backend="eager", fullgraph=True)
        for size in sizes:
            torch.testing.assert_close(compiled(argument(size)), target(argument(size)))
        return job.loaded_entries, job.traced

    with torch._dynamo.config.patch(recompile_limit=2):
        assert [serve([size]) for size in (2, 3, 4)] == [(0, 1)] * 3
        assert serve([2, 3, 4, 5]) == (1, 1)
        assert serve([4, 3, 2, 5]) == (2, 0)


def test_loading_draws_no_random_numbers(job):
    source = """
        import random

        width = torch.compiler.assume_constant_result(lambda: int(torch.randint(9, ())) + random.randrange(9))
        target = lambda x: x * width()
    """

    def start(**settings):
        compiled = torch.compile(job.start(source, **settings).target, backend="eager")
        torch.manual_seed(0), random.seed(0)
        return compiled(torch.ones(1)).item(), torch.rand(1).item(), random.random()

    assert start(cache=None) == start() == start() and job.traced == 0


@pytest.mark.parametrize("verify", [False, True])
def test_a_constant_result_is_asked_for_once_even_if_the_entry_is_rejected(job, verify):
    source = """
        import random

        generator = random.Random(os.environ["SAVING_SEED"])
        draw = torch.compiler.assume_constant_result(lambda: generator.random() * GAIN)
        GAIN, target = 1, lambda x: x * draw()
    """
    for seed in "aab":
        with mock.patch.dict(os.environ, SAVING_SEED=seed):
            module = job.start(source, verify=verify)
        compiled, expected = torch.compile(module.target, backend="eager"), random.Random(seed)
        assert compiled(torch.ones(1, dtype=torch.double)).item() == expected.random()
        assert module.generator.getstate() == expected.getstate()
    module.GAIN = 0
    assert compiled(torch.ones(1, dtype=torch.double)).item() == 0


def on_stock_and_twice(job, source, seeds=(0, 0)):
    """What the second of two starts gives, and what stock gives in its place."""

    def start(seed, is_stock=False):
        module = job.start(source)
        if is_stock:
            tripguard.disable()
        torch.manual_seed(seed), random.seed(seed)
        result = torch.compile(module.target, backend="aot_eager")(torch.ones(1))
        return result.tolist(), result.dtype, getattr(module, "state", None)

    expected = start(seeds[1], is_stock=True)
    start(seeds[0])
    return start(seeds[1]), expected


@pytest.mark.parametrize(
    ("question", "context", "is_loaded"),
    [
        ("torch.is_grad_enabled()", "torch.no_grad()", False),
        ("torch.is_autocast_enabled('cpu')", "torch.autocast('cpu')", False),
        ("torch.compiler.is_compiling()", "torch.enable_grad()", True),
    ],
)
def test_a_constant_result_is_asked_for_in_the_state_of_the_trace(job, question, context, is_loaded):
    source = f"""
        gain = torch.compiler.assume_constant_result(lambda: 2 + {question})

        def target(x):
            with {context}:
                return x * gain()
    """
    actual, expected = on_stock_and_twice(job, source)
    assert actual == expected and job.loaded_entries == is_loaded


@pytest.mark.parametrize("draw", ["random.random()", "torch.rand(1).item()"])
def test_a_trace_after_a_rejected_entry_draws_as_on_stock(job, draw):
    source = f"""
        import random

        draw = torch.compiler.assume_constant_result(lambda: {draw})
        target = lambda x: x * draw() - draw()
    """
    actual, expected = on_stock_and_twice(job, source, seeds=(0, 1))
    assert actual == expected and job.rejected_entries


def test_untraced_code_runs_as_often_before_a_graph_break(job):
    source = """
        state = 0

        @torch.compiler.allow_in_graph
        def counted(x):
            global state
            state += 1
            return x * state

        def target(x):
            y = counted(x)
            torch._dynamo.graph_break()
            return y + 1
    """
    actual, expected = on_stock_and_twice(job, source)
    assert actual == expected


def test_a_replaced_kernel_draws_its_own_numbers(job, monkeypatch):
    monkeypatch.setattr(torch, "relu", lambda x: x * random.random())
    actual, expected = on_stock_and_twice(job, "target = lambda x: F.relu(x)", seeds=(0, 1))
    assert actual == expected


def test_untraced_code_fills_in_its_settings_as_in_a_trace(job):
    source = """
        GAIN, MEMO = None, {}

        @torch.compiler.allow_in_graph
        def scaled(x):
            global GAIN
            GAIN = GAIN or 2
            if "act" not in MEMO:
                MEMO["act"] = "relu"
            return getattr(F, MEMO["act"])(x) * GAIN

        target = lambda x: scaled(x)
    """
    for traced in (1, 0):
        module = job.start(source)
        assert torch.compile(module.target, backend="aot_eager")(torch.ones(1)).item() == 2
        assert (job.traced, module.GAIN, module.MEMO) == (traced, 2, {"act": "relu"}), job.said


def test_a_reason_for_not_saving_outlasts_a_reset(job):
    job.run("target = lambda x: x * (hash('a') % 7)")
    torch.compiler.reset()
    assert "hash(), which differs in each process, at program.py:2. Move" in " ".join(
        str(tripguard.explain()).split()
    )


def test_verify_traces_what_it_loads(job):
    source = "target = lambda x: x.sin() * x.size(0)\nrun = lambda f: [f(torch.ones(it)) for it in (2, 3, 4)]"
    job.run(source).run(source, verify=True)
    assert (job.loaded_entries, job.traced, job.saved_entries) == (2, 2, 0)


def test_verify_raises_if_the_graphs_differ(job, monkeypatch):
    from tripguard._engine.builder import Built

    source = "GAIN = 2\ntarget = lambda x: x * GAIN"
    job.run(source)
    monkeypatch.setattr(Built, "failures", lambda *_, **__: [])  # a fault in the guards
    with pytest.raises(tripguard.VerificationError, match="another graph"):
        job.run(source.replace("2", "3"), verify=True)
