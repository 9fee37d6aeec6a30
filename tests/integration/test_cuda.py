"""CUDA tensors and CUDA graphs."""

import pytest
import torch
from torch import nn

from .harness import compare

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))


def test_moving_a_model_between_devices():
    def program(run):
        model = network()
        compiled = run.compile(model)
        for device in ("cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count())[:2]), "cpu"):
            model.to(device)
            run.settle(lambda device=device: compiled(torch.randn(3, 4).to(device)))

    compare(program)


def test_autocast():
    def program(run):
        compiled = run.compile(network().cuda())
        for enabled in (True, False):
            with torch.autocast("cuda", enabled=enabled):
                run.settle(lambda: compiled(torch.randn(3, 4).cuda()))

    compare(program, backend="aot_eager", tolerance=1e-2)


@pytest.mark.slow
def test_cuda_graphs():
    def program(run):
        model = network().cuda()
        compiled = run.compile(model, mode="reduce-overhead")

        def step():
            torch.compiler.cudagraph_mark_step_begin()
            with torch.no_grad():
                return compiled(torch.randn(3, 4).cuda()).clone()

        run.settle(step)
        model[0].weight = nn.Parameter(torch.randn(8, 4).cuda())
        run.settle(step)

    compare(program, backend="inductor", tolerance=1e-3)
