"""Programs that start again without tracing."""

import gc
import traceback
import weakref

import pytest
import torch

import tripguard

pytestmark = pytest.mark.filterwarnings("error::tripguard.TripguardWarning")

PLAIN = "def target(x):\n    return x.sin() + 1\n"
TRAINING = """
    target = nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.LayerNorm(4), nn.Dropout(0.0))

    def run(model):
        losses = [model(torch.randn(rows, 4)).square().sum() for rows in (2, 3, 5)]
        kept = torch.autograd.grad(losses[0], list(target.parameters()), retain_graph=True)
        return kept, torch.autograd.grad(losses, list(target.parameters()))
"""
BREAKS = """
    def inner(x):
        torch._dynamo.graph_break()
        return x.cos()

    def outer(gain):
        def function(x):
            with torch.no_grad():
                y = inner(x * gain)
                torch._dynamo.graph_break()
            finish = lambda z: z + y
            torch._dynamo.graph_break()
            return finish(x)

        return function

    target = outer(3)
"""
PROGRAMS = {
    "training with dynamic shapes": TRAINING,
    "graph breaks in a closure": BREAKS,
    "local classes": """
        def build():
            class Mode(enum.Enum):
                FAST = 2

            @dataclasses.dataclass
            class Result:
                value: object

            Pair = collections.namedtuple("Pair", "first second")

            class Layer(nn.Module):
                mode = Mode.FAST

                def forward(self, x):
                    return Pair(Result(x * self.mode.value).value, x)

            return Layer()

        target = build()
    """,
    "higher-order operators": """
        from torch.utils.checkpoint import checkpoint

        class Twice(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, gradient: gradient * 3)

        def target(x):
            return checkpoint(torch.sin, Twice.apply(x), use_reentrant=False) + torch.vmap(torch.cos)(x)

        def run(function):
            x = torch.ones(3, requires_grad=True)
            return torch.autograd.grad(function(x).sum(), x)
    """,
    "inputs that are written": """
        log = []

        def target(x, y):
            x.add_(y)
            log.append(1)
            return x[1:], torch.tensor([1.0, 2.0]) * len(y)

        run = lambda function: (log.clear(), function(torch.ones(3), torch.ones(3)), len(log))[1:]
    """,
    "an id as a key": """
        class Table: ...
        first, second = Table(), Table()
        gains = {id(first): 2, id(second): 3}
        target = lambda x: x * gains[id(first)] + gains.get(id(second))
    """,
    "a deep copy": """
        import copy

        settings = {"gains": [2]}
        target = lambda x: x * copy.deepcopy(settings)["gains"][0] * ("a" in {"a", "b", "c"})
    """,
    "pytrees": """
        from torch.utils import _pytree

        target = lambda x: _pytree.tree_map(torch.sin, {"a": x, "b": [x + 1]})
    """,
    "random numbers": """
        import random

        target = lambda x: x * random.random()
        run = lambda function: (random.seed(0), function(torch.ones(2)))[1]
    """,
    "a default device": """
        target = lambda x: x + torch.ones(4)

        def run(function):
            with torch.device("cpu"), torch.autocast("cpu"):
                return function(torch.ones(4))
    """,
    "an optimizer with its state": """
        weight = nn.Parameter(torch.ones(3))
        weight.grad = torch.ones(3)
        optimizer = torch.optim.SGD([weight], lr=0.5, momentum=0.5)
        optimizer.step()
        target = lambda: optimizer.step()

        def run(step):
            with torch.no_grad():
                weight.fill_(1), optimizer.state[weight]["momentum_buffer"].fill_(1)
            step()
            return weight.detach().clone()
    """,
}


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_starts_without_tracing(job, name, backend):
    entries = job.run(PROGRAMS[name], backend).entries
    assert (job.said, job.saved_entries) == ([], entries) and job.traced
    job.run(PROGRAMS[name], backend)
    assert (job.said, job.traced, job.entries) == ([], 0, 0) and 0 < job.loaded_entries <= entries


def test_inductor_needs_nothing_but_the_folder(job, tmp_path):
    from torch._inductor.utils import fresh_cache

    source = (
        "target = nn.Linear(4, 1)\nrun = lambda it: torch.autograd.grad(it(torch.ones(4)), target.weight)"
    )
    for expected in (1, 0):
        with fresh_cache(dir=tmp_path):
            assert job.run(source, "inductor").traced == expected


@pytest.mark.parametrize("name", ["Adam", "RMSprop"])
def test_a_new_optimizer_starts_without_tracing(job, name):
    for is_first in (True, False):
        job.start("")
        weights = [torch.nn.Parameter(torch.ones(3)) for _ in range(2)]
        steps = [getattr(torch.optim, name)([it], lr=0.1).step for it in weights]
        steps[0] = torch.compile(steps[0], backend="aot_eager")
        for weight, step in list(zip(weights, steps, strict=True)) * 3:
            weight.grad = weight.detach() * 2
            step()
        torch.testing.assert_close(*weights)
        assert bool(job.traced) is is_first, job.said


def test_loading_stops_at_the_recompile_limit(job):
    for limit, expected in ((8, 0), (2, 2)):
        compiled = torch.compile(job.start(PLAIN).target, backend="eager", dynamic=False)
        with torch._dynamo.config.patch(recompile_limit=limit):
            for size in range(2, 6):
                compiled(torch.ones(size))
        assert job.loaded_entries == expected


def test_a_loaded_entry_takes_the_native_path(job):
    for _ in range(2):
        compiled = torch.compile(job.start(TRAINING, verify=False).target, backend="aot_eager")
        before = tripguard._core.counters()
        for _ in range(12):
            compiled(torch.ones(2, 4)).sum().backward()
    after = tripguard._core.counters()
    assert job.traced == 0 and job.direct_calls >= 9 and job.fast_checks >= 8
    assert all(after[it] - before[it] >= 8 for it in ("fed_graphs", "planned_graphs", "planned_backwards"))


def test_a_loaded_entry_sees_later_changes(job):
    job.run(TRAINING).run(TRAINING)
    model, x = job.module.target, torch.ones(2, 4)
    compiled = torch.compile(model, backend="aot_eager")
    with model[1].register_forward_hook(lambda *given: given[2] * torch.arange(4)):
        torch.testing.assert_close(compiled(x), model(x))
    assert job.traced == 1 and "hook" in str(tripguard.explain())
    torch.testing.assert_close(compiled(x), model(x))
    assert job.traced == 1


def test_a_variant_is_loaded_as_a_variant(job):
    for expected in (2, 0):
        model, x = job.start("target = nn.Linear(2, 2)").target, torch.ones(2)
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        with torch._dynamo.config.patch(recompile_limit=1):
            compiled(x)
            model.register_forward_hook(lambda *given: given[2] * 2)
            torch.testing.assert_close(compiled(x), model(x))
        assert job.traced == expected


def test_it_works_on_after_disable(job):
    compiled = torch.compile(job.run(PLAIN).run(PLAIN).module.target, backend="aot_eager")
    tripguard.disable()
    assert compiled(torch.zeros(4)).tolist() == [1] * 4 and job.traced == 0
    assert compiled(torch.zeros(4, dtype=torch.double)).dtype == torch.double and job.traced == 1


def test_sizes_that_were_loaded_count_towards_dynamic_shapes(job):
    compiled = torch.compile(job.run(PLAIN).run(PLAIN).module.target, backend="aot_eager")
    for size in (5, 6, 7):
        compiled(torch.ones(size))
    assert job.traced == 1


def test_loading_is_no_recompile(job):
    job.run(TRAINING)
    with tripguard.no_recompiles():
        assert job.run(TRAINING).loaded_entries == 2


def test_a_moved_file_with_new_comments_and_other_code_hits(job):
    job.run(BREAKS)
    edited = "\n    # A comment.\n    def unrelated(): ...\n" + BREAKS.replace(
        "  finish =", "  # More.\n\n            finish ="
    )
    assert job.run(edited, file="elsewhere/program.py").traced == 0


def test_a_traceback_has_the_lines_of_today(job):
    source = """
        @torch.compiler.disable
        def fail(x):
            raise KeyError

        def target(x):
            x = x + 1
            torch._dynamo.graph_break()
            x = x + 1
            return fail(x)
    """
    for blank_lines in (0, 100):
        edited = source.replace("x = x + 1\n", "x = x + 1\n" + "\n" * blank_lines)
        function, lines = job.start(edited, file=f"{blank_lines}.py").target, []
        for it in (function, torch.compile(function, backend="eager")):
            with pytest.raises(KeyError) as caught:
                it(torch.ones(1))
            lines.append([(it.filename, it.lineno) for it in traceback.extract_tb(caught.tb)[-2:]])
        assert lines[0] == lines[1]
    assert job.traced == 0


def test_a_loaded_entry_keeps_nothing_alive(job):
    source = "target = lambda layer, x: layer(x)\nbuild = lambda: type('Local', (nn.Linear,), {})(2, 2)"
    for _ in range(2):
        module = job.start(source)
        names, layer, x = set(vars(module)), module.build(), torch.ones(2)
        torch.compile(module.target, backend="eager")(layer, x)
    references = [weakref.ref(it) for it in (layer, x, type(layer))]
    del layer, x
    gc.collect(), gc.collect()
    assert job.traced == 0 and [it() for it in references] == [None] * 3
    assert all(it.startswith("__import_") for it in vars(module).keys() - names)


def test_a_backward_that_cannot_be_compiled_harms_no_forward(job, monkeypatch):
    from torch._dynamo.backends import debugging

    def forward_only(graph, inputs, original=debugging.boxed_nop):
        assert not any("tangents" in it.name for it in graph.graph.nodes), "no backward"
        return original(graph, inputs)

    monkeypatch.setattr(debugging, "boxed_nop", forward_only)
    assert job.run("target = nn.Linear(4, 2)").unsaveable_entries == 1 and "no backward" in job.said[0]
