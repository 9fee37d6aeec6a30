"""Equal graphs are compiled once, and graphs that differ in anything that a backend sees are not."""

import contextlib
import gc
import threading
import time
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import tripguard

X = torch.linspace(-1, 1, 8).reshape(2, 4)
SETTINGS = {"scale": 2.0}


class Layer(nn.Module):
    """Each layer needs an entry of its own."""

    def __init__(self, index, body=torch.tanh):
        super().__init__()
        self.index, self.body, self.proj = index, body, nn.Linear(4, 4)

    def forward(self, x, slots):
        return self.body(self.proj(x)) + slots[self.index]


def layers(count, **options):
    return [Layer(it, **options) for it in range(count)], [X + it for it in range(count)]


def again(function):
    """The function under a guard on its first argument, which no graph sees."""
    return lambda turn, *args: function(*args) if f"{turn:>2}" else None


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_layers_that_pick_a_slot_share_one_graph(play, backend):
    def job(compile):
        blocks, slots = layers(10)
        steps = list(map(compile, blocks))
        with torch.no_grad():
            for scale in range(4):
                yield [step(X * scale, slots) for step in steps]

    tally = play(job, backend)
    assert (tally.entries, tally.shared_graphs, tally.eager_calls) == (10, 9, 0)
    assert (tally.compiles, tally.generalised_sources) == (backend != "eager", 0)


def test_any_other_backend_is_called_as_on_stock(play):
    graphs = []

    def job(compile):
        blocks, slots = layers(10)
        yield [compile(it)(X, slots).detach() for it in blocks]

    tally = play(job, lambda graph, _: graphs.append(graph) or graph)
    assert (len(graphs), tally.shared_graphs, tally.eager_calls) == (8, 0, 2)


def test_names_and_functions_do_not_count(play):
    def job(compile):
        yield compile(lambda x, y: x.sin() * y)(X, X + 1)
        yield compile(lambda held: held["a"].sin() * held["b"])({"a": X + 2, "b": X + 3})

    assert play(job).compiles == 1


def test_a_class_for_each_layer(play):
    def job(compile):
        blocks, slots = layers(10)
        for block in blocks:
            block.__class__, block.index = type("Sharded", (Layer,), {}), 0
            yield compile(block)(X, slots).detach()

    tally = play(job)
    assert (tally.compiles, tally.eager_calls) == (1, 0)


NEARLY_EQUAL = {
    "the sign of zero": (lambda x: 1 / (x * 0.0), lambda x: 1 / (x * -0.0)),
    "an int and a float": (lambda x: x.long() * 1, lambda x: x.long() * 1.0),
    "a flag and an int": (lambda x: (x > 0) + True, lambda x: (x > 0) + 1),
    "the order of operands": (lambda x: x.sin() - x, lambda x: x - x.sin()),
    "a keyword": (lambda x: x.sum(dim=0), lambda x: x.sum(dim=1)),
    "a slice": (lambda x: x[:1] + 1, lambda x: x[1:] + 1),
    "a literal": (lambda x: x + torch.tensor(1.0), lambda x: x + torch.tensor(2.0)),
    "a nested graph": (
        lambda x: torch.cond(x.sum() > -1, torch.sin, torch.cos, (x,)),
        lambda x: torch.cond(x.sum() > -1, torch.cos, torch.sin, (x,)),
    ),
}


@pytest.mark.parametrize("case", NEARLY_EQUAL)
def test_graphs_that_are_nearly_equal(play, case):
    tally = play(lambda compile: [compile(it)(X.abs() + 1) for it in NEARLY_EQUAL[case]])
    assert (tally.compiles, tally.shared_graphs) == (2, 0)


BIG = torch.arange(32.0).reshape(8, 4)
OTHER_INPUTS = {
    "a dtype": lambda: (X.double(), X.clone()),
    "a size": lambda: (X[:1].clone(), X[:1].clone()),
    "strides": lambda: (X.T.contiguous().T, X.clone()),
    "an offset": lambda: (BIG.clone()[4:6], X.clone()),
    "one storage": lambda: ((it := X.clone()), it.view(2, 4)),
    "gradients": lambda: (X.clone(), X.clone().requires_grad_()),
    "a parameter": lambda: (X.clone(), nn.Parameter(X.clone(), False)),
}


@pytest.mark.parametrize("case", [*OTHER_INPUTS, None])
def test_inputs_that_differ(play, case):
    def job(compile):
        step = compile(again(lambda x, y: x.mul_(2).detach() + y))
        yield step("a", X.clone(), X.clone())
        yield step("b", *OTHER_INPUTS.get(case, lambda: (X + 1, X + 2))()).detach()

    assert play(job, dynamic=False).shared_graphs == (case is None)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    yield
    torch.set_default_dtype(torch.float32)


SURROUNDINGS = {
    "autocast": lambda: torch.autocast("cpu"),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "the default dtype": lambda: default_dtype(torch.float64),
    "a config": lambda: torch._functorch.config.patch(cse=False),
    "an attention kernel": lambda: nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH),
}


@pytest.mark.parametrize("case", [*SURROUNDINGS, None])
def test_surroundings_that_differ(play, case):
    def attend(x):
        return nn.functional.scaled_dot_product_attention(x, x, x) @ x.mT, torch.ones(1)

    def job(compile):
        step = compile(again(attend))
        yield step("a", X[None, None])
        with SURROUNDINGS.get(case, contextlib.nullcontext)():
            yield step("b", X[None, None])

    assert play(job).shared_graphs == (case is None)


def test_options_of_the_backend(tally):
    for turn, options in enumerate(({}, {"cpp.simdlen": 1}, {})):
        torch.compile(again(torch.sin), options=options)(str(turn), X)
    assert (tally.compiles, tally.shared_graphs) == (2, 1)


@torch.compiler.allow_in_graph
def scaled(x):
    return x * SETTINGS["scale"]


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_what_untraced_code_reads(play, monkeypatch, backend):
    def job(compile):
        step = compile(again(scaled))
        for turn, scale in zip("abccb", (2.0, 3.0, 2.0, 3.0, 5.0), strict=True):
            monkeypatch.setitem(SETTINGS, "scale", scale)
            yield step(turn, X)

    tally = play(job, backend)
    assert (tally.compiles, tally.shared_graphs) == (3, 2)


def test_a_backward_rule_of_a_local_operator(play):
    slope = [2.0]

    @torch.library.custom_op("sharing::copy", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    copy.register_fake(torch.empty_like)
    copy.register_autograd(lambda _, gradient: gradient * slope[0])

    def job(compile):
        step = compile(again(copy))
        for turn, slope[0] in zip("abcb", (2.0, 2.0, 3.0, 3.0), strict=True):
            yield torch.autograd.grad(step(turn, x := X.clone().requires_grad_()).sum(), x)

    tally = play(job)
    assert (tally.compiles, tally.shared_graphs) == (2, 2)


def test_untraced_code_that_asks_c_is_not_shared(tally):
    step = torch.compile(again(torch.compiler.allow_in_graph(lambda x: x * time.time())), backend="aot_eager")
    step("a", X), step("b", X)
    assert (tally.compiles, tally.shared_graphs) == (2, 0)


class Steep(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * (2 if gradient.shape[0] > 4 else 3)


@torch.compiler.allow_in_graph
def steep(x):
    return Steep.apply(x)


def test_shape_guards_that_the_backend_adds(play):
    """Only the backend runs the backward rule, which depends on a size."""

    def job(compile):
        step = compile(again(steep))
        for turn, rows in zip("abbc", (6, 8, 3, 2), strict=True):
            x = torch.ones(rows, 1, requires_grad=True)
            yield torch.autograd.grad(step(turn, x).sum(), x)

    tally = play(job, dynamic=True)
    assert (tally.entries, tally.compiles) == (4, 2)


def test_a_float_that_the_backend_compiles_in(play):
    def job(compile):
        step = compile(again(lambda x, width: nn.functional.huber_loss(x, -x, delta=width)))
        for turn, width in zip("aaabbb", (0.1, 0.2, 0.3, 0.3, 0.4, 0.2), strict=True):
            yield step(turn, X, width)

    play(job)


def test_tensor_subclasses(play):
    def job(compile):
        step = compile(again(torch.sin))
        for turn, x in zip("abc", (X, X + 1, X.T.contiguous().T), strict=True):
            result = step(turn, TwoTensor(x.clone(), x * 2))
            yield result.a, result.b

    tally = play(job)
    assert (tally.compiles, tally.shared_graphs) == (2, 1)


@pytest.mark.parametrize("way", ["plain", "inside", "outside", "reentrant"])
def test_training_and_checkpoints(play, way):
    def job(compile):
        inside = {"body": lambda x: checkpoint(torch.tanh, x, use_reentrant=False)} if way == "inside" else {}
        blocks, slots = layers(10, **inside)
        steps = list(map(compile, blocks))
        for _ in range(4):
            x = X.clone().requires_grad_()
            for step in steps:
                is_wrapped = way in ("outside", "reentrant")
                x = (
                    checkpoint(step, x, slots, use_reentrant=way == "reentrant")
                    if is_wrapped
                    else step(x, slots)
                )
            x.sum().backward()
            yield [it.proj.weight.grad for it in blocks]

    tally = play(job)
    assert tally.compiles <= 3 and not tally.eager_calls


def test_one_entry_may_retain_its_graph_after_another_has_donated_its_buffers(play):
    def job(compile):
        step = compile(again(lambda x: (x @ x.T).relu().softmax(-1) @ x))
        for turn in "aaaabbbb":
            x = X.clone().requires_grad_()
            loss = step(turn, x).square().sum()
            yield [torch.autograd.grad(loss, x, retain_graph=turn == "b") for _ in range(1 + (turn == "b"))]

    assert play(job, "inductor").compiles == 1


@pytest.mark.parametrize("is_whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_ddp(play, is_whole):
    """Whole models are split into buckets. Layers are compiled inside an eager model."""

    class Stack(nn.ModuleList):
        def forward(self, turn, x):
            for layer in self if f"{turn:>2}" else ():
                x = layer(x, slots)
            return x

    def job(compile):
        blocks = layers(3 if is_whole else 10)[0]
        for block in blocks if is_whole else ():
            block.body = nn.Sequential(nn.Linear(4, 40_000), nn.Linear(40_000, 4))
        model = Stack(blocks if is_whole else map(compile, blocks))
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1)
        model = compile(model) if is_whole else model
        for turn in "aabbab":
            model(turn, X).sum().backward()
            yield [it.proj.weight.grad for it in blocks]

    slots = layers(10)[1]
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        tally = play(job)
    finally:
        torch.distributed.destroy_process_group()
    assert tally.shared_graphs >= (1 if is_whole else 8) and not tally.eager_calls


def test_threads(tally):
    blocks, slots = layers(12)
    results = {}

    @torch.no_grad()
    def work(part):
        for block in part * 5:
            results[block.index] = torch.compile(block, backend="aot_eager")(X, slots)

    threads = [threading.Thread(target=work, args=(blocks[it::3],)) for it in range(3)]
    [it.start() for it in threads]
    [it.join() for it in threads]
    for block in blocks:
        torch.testing.assert_close(results[block.index], block(X, slots))
    assert (tally.compiles, tally.eager_calls) == (1, 0)


def test_entries_share_a_plan(tally, monkeypatch):
    blocks, slots = layers(4)
    made, make = [], tripguard._core.graph_plan
    monkeypatch.setattr(tripguard._core, "graph_plan", lambda it: made.append(it) or make(it))
    before = tripguard._core.counters()["planned_graphs"]
    for step in [torch.compile(it, backend="aot_eager") for it in blocks] * 6:
        step(X, slots)
    assert len(made) == 1 and tripguard._core.counters()["planned_graphs"] - before >= 3 * len(blocks)


def test_a_hit_tries_two_entries_however_many_there_are(tally):
    tripguard.enable()
    blocks, slots = layers(10)
    steps = [torch.compile(it, backend="eager") for it in blocks]
    for _ in range(4):
        before = tripguard._core.counters()["entries_tried"]
        [step(X, slots) for step in steps]
    assert len(steps) <= tripguard._core.counters()["entries_tried"] - before <= 2 * len(steps)


def test_entries_that_differ_in_two_values_see_each_change(tally):
    tripguard.enable()
    blocks, slots = layers(5)
    calls = [(it, torch.compile(it, backend="eager", dynamic=False), x) for it in blocks for x in (X, X[:1])]
    for turn in range(8):
        if turn == 5:  # by now each entry has its lookup key
            blocks[0].index, blocks[3].index = 3, 0
        for block, step, x in calls:
            torch.testing.assert_close(step(x, slots), block(x, slots))
    assert (tally.entries, tally.eager_calls) == (len(calls), 0)


@pytest.mark.slow
def test_a_shared_plan_serves_no_entry_whose_input_has_changed_its_layout(tally):
    blocks, slots = layers(3)
    steps = [torch.compile(it) for it in blocks]
    with torch.no_grad():
        for turn in range(10):
            if turn == 5:  # the plan, which checks no strides, is in use by now
                blocks[1].proj.weight.data = blocks[1].proj.weight.data.t()
            for block, step in zip(blocks, steps, strict=True):
                torch.testing.assert_close(step(X, slots), block(X, slots))
    assert (tally.compiles, tally.shared_graphs) == (2, 2)


def test_the_code_is_freed_with_its_last_entry(tally):
    from tripguard._dynamo.recompiles import sharing

    step = torch.compile(lambda x, kind: x * kind.scale, backend="aot_eager")
    kinds = [type("Kind", (), {"scale": 2}) for _ in range(2)]
    [step(X, it()) for it in kinds]
    (code,) = (weakref.ref(it.code) for it in sharing._graphs.values())
    for is_alive in (True, False):
        kinds.pop()
        [gc.collect() for _ in range(3)]
        assert (code() is not None) == is_alive


def test_a_reset_compiles_afresh(tally):
    for _ in range(2):
        torch.compile(again(torch.sin), backend="aot_eager")("a", X)
        assert counters["aot_autograd"].pop("total") == 1
        torch.compiler.reset()


def test_a_float_that_becomes_an_input_does_not_turn_sharing_off(play):
    """Dynamo makes the node for such a float with keyword arguments."""

    def job(compile):
        for function in (lambda x, gain: x * gain, lambda y, scale: y * scale):
            yield compile(function)(torch.ones(3), 0.5)

    assert play(job, dynamic=True).shared_graphs == 1
