"""Shared graphs and generalised values survive a restart."""

import json
import zipfile

import pytest
import torch
from torch._dynamo.utils import counters

import tripguard

LAYERS = """
class Layer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.proj = index, nn.Linear(4, 4)
    def forward(self, x, slots):
        return self.proj(x).tanh() + slots[self.index]

torch.manual_seed(0)
layers, slots = [Layer(it) for it in range(COUNT)], [torch.full((4,), it / 9) for it in range(COUNT)]
def target(layer, x): return layer(x, slots)
def run(step):
    x = first = torch.ones(2, 4, requires_grad=TRAINS)
    with torch.set_grad_enabled(TRAINS):
        for layer in layers:
            x = step(layer, x)
            if TRAINS and layer.index == EARLY:
                torch.autograd.grad(x.sum(), first)
                x = first = x.detach().requires_grad_()
    return torch.autograd.grad(x.sum(), first) if TRAINS else x
"""


def layers(count=10, trains=False, early=-1):
    return f"COUNT, TRAINS, EARLY = {count}, {trains}, {early}\n{LAYERS}"


def blobs_of(file):
    return frozenset(json.loads(zipfile.ZipFile(file).read("tripguard.json"))["blobs"])


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_shared_graph_is_stored_once_and_loaded_once(job, backend):
    assert (job.run(layers(), backend).saved_entries, job.shared_graphs) == (10, 9)
    (blobs,) = set(map(blobs_of, job.files()))
    assert blobs
    job.run(layers(), backend)
    assert (job.traced, job.loaded_entries, job.shared_graphs, job.eager_calls) == (0, 10, 9, 0)


@pytest.mark.parametrize("early", [-1, 2])
def test_each_entry_gets_a_backward_graph_that_was_compiled_before_or_after_it(job, early):
    job.run(layers(6, True, early), "inductor")
    counters["aot_autograd"].clear()
    job.run(layers(6, True, early).replace("in layers", "in layers[:1] + layers[:0:-1]"), "inductor")
    assert (job.traced, job.loaded_entries, counters["aot_autograd"]["total"]) == (0, 6, 0)


def test_more_layers_than_were_saved(job):
    for count in (9, 12):
        module = job.start(layers(12))
        del module.layers[count:]
        module.run(torch.compile(module.target, backend="aot_eager"))
    assert (job.loaded_entries, job.traced, job.eager_calls) == (9, 3, 0)


CHANGING = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.log = 0, []
    def forward(self, x, request):
        self.steps += 1
        self.log.append(x.sum())
        return x * self.steps if request != "health" else x
"""


def count_to(job, steps, first=0, **settings):
    model = job.start(CHANGING, **settings).Model()
    model.steps, step = first, torch.compile(model, backend="aot_eager")
    for number in range(first + 1, first + steps + 1):
        assert step(torch.ones(1), f"r{number}").item() == number and len(model.log) == number - first
    if steps > 9:
        assert step(torch.ones(1), "health").item() == 1
    return job


def test_generalised_entries_load(job):
    assert (count_to(job, 20).saved_entries, job.generalised_sources) == (10, 3)
    assert (count_to(job, 20).traced, job.eager_calls, job.generalised_sources) == (0, 0, 3)
    assert (count_to(job, 20, first=1000).traced, job.eager_calls) == (0, 0)


def test_a_restart_generalises_where_the_first_start_would_have(job):
    count_to(job, 8)
    assert (count_to(job, 20).loaded_entries, job.traced, job.eager_calls) == (8, 2, 0)


def test_giving_up_at_the_limit_takes_no_trace_the_second_time(job):
    for start in range(2):
        target = job.start("def target(x, name): return x * len(name)", frozen=bool(start)).target
        step = torch.compile(target, backend="aot_eager")
        assert [step(torch.ones(1), "a" * it).item() for it in range(2, 12)] == [*range(2, 12)]
        assert job.eager_calls == 2
    assert tripguard.explain()[-1].outcome == "eager"
    step = torch.compile(job.start("def target(x, name): return x * len(name)").target, backend="aot_eager")
    step(torch.ones(1), "a" * 10)
    assert (job.traced, job.eager_calls) == (1, 0)
