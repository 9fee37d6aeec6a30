"""Shared code and generalised values under CUDA graphs."""

import pytest
import torch
from torch import nn
from torch._dynamo.utils import counters

import tripguard

from ..scenes import empty
from ..stand_in import take_log

pytestmark = pytest.mark.skipif(torch.__version__ < "2.14", reason="sharing needs PyTorch 2.14")


class Layer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.steps, self.gain = index, 0, nn.Parameter(empty(8))

    def forward(self, x, slots):
        return (x * self.gain).sin() + slots[self.index]


@pytest.mark.parametrize("trains", [False, True])
def test_each_layer_replays_with_its_own_weights(trains):
    counters.clear()
    layers, slots = [Layer(it) for it in range(10)], [empty(8) for _ in range(10)]
    steps = [torch.compile(it, mode="reduce-overhead") for it in layers]
    with torch.set_grad_enabled(trains):
        for _ in range(6):
            take_log()
            torch.compiler.cudagraph_mark_step_begin()
            outputs = [empty(8).requires_grad_(trains)]
            for step in steps:
                outputs.append(step(outputs[-1], slots))
            assert len({it.data_ptr() for it in outputs}) == len(outputs)  # none has been overwritten
            if trains:
                torch.autograd.grad(outputs[-1].sum(), [it.gain for it in layers])
    assert sum("replay {" in it for it in take_log()) == len(layers) * (1 + trains)
    assert counters["aot_autograd"]["total"] <= 1 + trains and not tripguard.stats().eager_calls


@pytest.mark.parametrize("is_read", [False, True])
@torch.no_grad()
def test_a_counter_never_costs_a_recording_for_each_value(is_read):
    def forward(layer, x):
        layer.steps += 1
        return x.sin() if not is_read or layer.steps < 9 else x * layer.steps

    layer, step = Layer(0), torch.compile(forward, mode="reduce-overhead")
    for _ in range(16):
        take_log()
        step(layer, empty(8))
    assert tripguard.stats().generalised_sources == (not is_read)
    assert any("replay {" in it for it in take_log()) == (not is_read)
