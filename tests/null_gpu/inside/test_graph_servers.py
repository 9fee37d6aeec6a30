"""The ways in which vLLM and SGLang capture their graphs, in small."""

import contextlib
import ctypes
import gc
import mmap
import types
from unittest import mock

import pytest
import torch
from torch import nn

import tripguard

from ..graph_cases import alias, captured, new, raises, triton_add

pytestmark = pytest.mark.usefixtures("guarded")
SIZES = (8, 4, 2)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 8)
        self.cache = [new(8, 8)]  # a plain attribute, which `state_dict` does not show

    def forward(self, x):
        return self.attend(self.project(x))

    def attend(self, x):
        self.cache[0][: len(x)].copy_(x)
        return triton_add(x, self.cache[0])


def model():
    with torch.device("cuda"):
        return nn.Sequential(Layer(), Layer()).eval()


class Runner:
    """One graph for each batch size, from the largest, over slices of the same inputs and in one pool."""

    def __init__(self, forward_of=lambda model: model.forward):
        self.model, self.inputs, self.graphs, self.outputs = model(), new(8, 8), {}, {}
        pool = None
        gc.freeze()
        for size in SIZES:
            batch, forward = types.SimpleNamespace(x=self.inputs[:size]), forward_of(self.model)

            def run(size=size, batch=batch, forward=forward):
                self.outputs[size] = alias(forward(batch.x))  # the output itself goes back to the pool

            with mock.patch("gc.collect"), mock.patch("torch.cuda.empty_cache"):
                self.graphs[size] = captured(run, pool=pool)
            pool = self.graphs[size].pool()

    def stale(self):
        return {it.source for graph in self.graphs.values() for it in tripguard.graph_changes(graph)}


def test_weights_that_are_updated_in_place_or_wrapped_again():
    runner = Runner()
    for layer in runner.model:
        layer.project.weight.data.copy_(new(8, 8))
        layer.project.weight = nn.Parameter(layer.project.weight.data, requires_grad=False)
    runner.outputs.clear()
    assert not any(map(raises, runner.graphs.values()))


@pytest.mark.parametrize(
    "forward_of", [lambda it: it.forward, lambda it: torch.compile(it.forward, backend="eager")]
)
def test_weights_that_are_repacked_after_loading(forward_of):
    runner = Runner(forward_of)
    layer = runner.model[1].project
    old = layer.weight
    layer.weight = nn.Parameter(old.t().contiguous().t())
    assert runner.stale() == {"self.model[1].project.weight"}


def test_a_reload_that_takes_the_weights_away_and_puts_the_same_memory_back():
    runner = Runner()
    saved = runner.model.state_dict()
    runner.model.to("meta").load_state_dict(model().state_dict(), assign=True)
    assert len(runner.stale()) == 4
    runner.model.load_state_dict(saved, assign=True)
    assert runner.stale() == set()


def test_a_cache_that_is_allocated_again():
    runner = Runner()
    runner.model[0].cache[0] = new(8, 8)
    assert runner.stale() == {"self.model[0].cache[0]"}


def test_sleep_mode():
    """Its allocator unmaps the pages of live tensors, and maps new ones at the same addresses."""

    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        weights = model()
    x = new(8, 8)
    graph = captured(lambda: weights(x))
    libc, fixed = ctypes.CDLL(None), 0x10
    libc.mmap.restype = ctypes.c_void_p
    for segment in pool.snapshot():
        place = ctypes.c_void_p(segment["address"]), ctypes.c_size_t(segment["total_size"])
        assert libc.munmap(*place) == 0
        gc.collect()
        torch.cuda.empty_cache()
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | fixed
        assert (
            libc.mmap(*place, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, ctypes.c_long(0)) == place[0].value
        )
    weights.load_state_dict(model().state_dict())
    assert pool.snapshot() and not raises(graph)


def test_weights_in_the_pool_that_the_graphs_share():
    def captured_in_the_pool(step):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=pool.id):
            held.append(step())
        return graph

    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        layer, held = nn.Linear(8, 8, device="cuda"), [new(8, 8)]
    layer(held[0])
    first = captured_in_the_pool(lambda: held[0] + 1)
    second = captured_in_the_pool(lambda: layer(held[1]).detach())
    del held[1:]  # the outputs, one of which the graphs pass on
    assert not raises(first) and not raises(second)
    layer.weight = nn.Parameter(new(8, 8))
    assert not raises(first) and raises(second)
    held.clear()
    assert raises(first)


def test_temporaries_from_a_pool_for_communication():
    pool, x = torch.cuda.MemPool(), new()

    def step():
        with torch.cuda.use_mem_pool(pool):
            shared = x + 1
        return shared * 2

    assert not raises(captured(step))


class Piecewise(nn.Module):
    """Each piece is compiled, takes its weights as arguments, and has its own graph. Attention is eager."""

    def __init__(self):
        super().__init__()
        self.layers, self.pool, self.graphs = model(), torch.cuda.graph_pool_handle(), []
        self.piece = torch.compile(lambda x, weight: (x * weight[0]).relu(), dynamic=False)

    def forward(self, x, captures):
        for layer in self.layers:
            self.graphs += [torch.cuda.CUDAGraph()] * captures
            weight, attended = layer.project.weight, None
            with torch.cuda.graph(self.graphs[-1], pool=self.pool) if captures else contextlib.nullcontext():
                x = self.piece(x, weight)
                attended = torch.empty_like(x)
            x = attended.copy_(layer.attend(x))
        return x


def test_pieces_that_pass_tensors_on_through_their_pool():
    whole, x = Piecewise(), new(8, 8)
    for captures in (False, True):
        whole(x, captures)
    whole.layers[0].cache[0] = new(8, 8)  # only eager code uses it
    assert not any(map(raises, whole.graphs))
    old = whole.layers[1].project.weight
    whole.layers[1].project.weight = nn.Parameter(old.clone())
    changes = [[it.source for it in tripguard.graph_changes(graph)] for graph in whole.graphs]
    assert changes == [[], ["self.layers[1].project.weight"]]
