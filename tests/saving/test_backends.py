"""What is saved of the backend's work: its result where guards cover that, and otherwise Dynamo's graph."""

import pytest
from torch._dynamo.utils import counters

from tripguard._dynamo.saving import backend_calls, fakes

from .test_loading import PROGRAMS

pytestmark = pytest.mark.filterwarnings("error::tripguard.TripguardWarning")

SYMBOLIC = {
    "sizes that the code compares": """
        target = lambda x, y, n: x[1:] * n + y.sum(0) if x.shape[0] > 2 and x.shape[1] == y.shape[1] else x
        run = lambda f: [f(torch.ones(n, n + 1), torch.ones(9, 2 * n)[:, : n + 1], n) for n in (3, 4, 5)]
    """,
    "sizes that come from data": """
        def target(x):
            count = (x > 0).sum().item()
            torch._check(count > 0)
            return torch.ones(count).sum() + x[x > 0].sum() + x.nonzero().sum()
    """,
    "a float that changes": """
        target = lambda x, gain: x * gain
        run = lambda f: [f(torch.ones(2), it) for it in (0.5, 1.5, 2.5)]
    """,
    "inputs that share memory": """
        target = lambda x, y: x.add_(1) * y

        def run(f):
            whole = torch.arange(6.0)
            return f(whole[:3], whole[1:4]), whole
    """,
    "branches and regions": """
        region = torch.compiler.nested_compile_region(lambda x: x.sin() * 2)
        target = lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (region(region(x)),))
    """,
    "an array": "import numpy\ntarget = lambda a: torch.as_tensor(a) + 1\nrun = lambda f: f(numpy.ones(2))",
}


@pytest.fixture
def replays(monkeypatch):
    """Counts the saved graphs that are given to a backend."""
    ran, run = [], fakes.Fakes.run
    monkeypatch.setattr(fakes.Fakes, "run", lambda *given: (ran.append(None), run(*given))[1])
    return ran


@pytest.mark.parametrize("name", PROGRAMS | SYMBOLIC)
def test_any_graph_can_be_given_to_the_backend_again(job, monkeypatch, replays, name):
    monkeypatch.setattr(backend_calls, "_is_plain", lambda *_: False)
    source, options = (PROGRAMS | SYMBOLIC)[name], {"fullgraph": name in SYMBOLIC}
    job.run(source, options=options)
    assert job.said == [] and not replays
    job.run(source, options=options)
    assert (job.said, job.traced) == ([], 0) and replays


OPERATOR = """
    library = torch.library.Library("restarted", "FRAGMENT")
    library.define("f(Tensor x) -> Tensor")
    target = lambda x: torch.ops.restarted.f(x)

    def run(function):
        x = torch.ones(4, requires_grad=True)
        return torch.autograd.grad(function(x).sum(), x)
"""
LIVE = """
    library.impl("f", lambda x: x * 2, "CPU")
    torch.library.register_fake("restarted::f", lambda x: torch.empty_like(x), lib=library)
"""
RULES = {
    "an Autograd kernel": f"""{LIVE}
    class Two(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch._C._AutoDispatchBelowAutograd():
                return torch.ops.restarted.f(x)

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    class Three(Two):
        @staticmethod
        def backward(ctx, gradient):
            return gradient * 3

    library.impl("f", (Two if GAIN == 2 else Three).apply, "Autograd")
    """,
    "an autocast rule": f"""{LIVE}
    dtype = torch.half if GAIN == 2 else torch.double
    torch.library.register_autocast("restarted::f", "cpu", dtype, lib=library)
    run = torch.autocast("cpu")(lambda function: function(torch.ones(4)))
    """,
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
@pytest.mark.parametrize("name", RULES)
def test_an_operator_starts_warm_until_its_rule_changes(job, monkeypatch, name, backend):
    """No source differs, as when a variable chooses the rule."""
    source = f"    GAIN = int(os.environ['GAIN'])\n{OPERATOR}{RULES[name]}"
    for gain, is_warm in ((2, False), (2, True), (3, None)):
        monkeypatch.setenv("GAIN", str(gain))
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        try:
            job.run(source, backend)
        finally:
            job.module.library._destroy()
        if is_warm is not None:
            assert job.said == [] and bool(job.traced) is not is_warm
        if is_warm and backend == "inductor":
            assert counters["aot_autograd"]["autograd_cache_hit"] == hits + 1
