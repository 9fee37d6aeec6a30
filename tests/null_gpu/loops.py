"""Users' loops under CUDA graphs, disturbed while they run, on stock and on Tripguard.

Moving the weights has a graph recorded while plans are in use. The profiler and `disable()` then have
PyTorch's own wrappers replay it, which raises if those keep an input alive for longer than a plan does.
"""

import functools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tripguard
from integration.harness import fresh_compiler

from . import paths
from .scenes import empty, with_cuda_graphs

mark = torch.compiler.cudagraph_mark_step_begin


def layers():
    return nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)).cuda()


def training(model, loss):
    def step():
        mark()
        model.zero_grad()
        loss(empty(8, 8)).sum().backward()

    return model, step


def graph_breaks():
    model = layers()

    def forward(x):
        x = model(x)
        torch._dynamo.graph_break()
        return model(x) @ x

    return training(model, with_cuda_graphs(forward))


def two_forward_passes():
    compiled = with_cuda_graphs(model := layers())
    return training(model, lambda x: compiled(x) + compiled(empty(8, 8)))


def outer_checkpoint():
    if torch.__version__ < "2.16":
        pytest.skip("stock refuses to replay this")
    compiled = with_cuda_graphs(model := layers())
    return training(model, lambda x: checkpoint(compiled, compiled(x), use_reentrant=False))


def compiled_optimizer():
    model = nn.Sequential(layers(), nn.Dropout())
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    optimizer.param_groups[0]["lr"] = empty(())  # the constructor would check its value
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
    _, backward = training(model, with_cuda_graphs(model))
    update = with_cuda_graphs(optimizer.step)
    return model, lambda: (backward(), update(), scheduler.step())[0]


def accumulation_with_no_marks():
    compiled = with_cuda_graphs(model := layers())
    for weight in model.parameters():
        weight.grad = torch.empty_like(weight)
    return model, lambda: [compiled(empty(8, 8)).sum().backward() for _ in range(2)]


def compiled_autograd():
    compiled = with_cuda_graphs(model := layers())

    def step():
        mark()
        model.zero_grad()
        loss = compiled(empty(8, 8)).sum()
        with torch._dynamo.compiled_autograd._enable(with_cuda_graphs):
            loss.backward()

    return model, step


def static_cache():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 32}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes)).cuda()
    cache, compiled = (
        transformers.StaticCache(model.config, max_cache_len=16),
        with_cuda_graphs(model.forward),
    )

    @torch.no_grad()
    def step():
        cache.reset()
        ids = torch.zeros(1, 4, dtype=torch.long, device="cuda")
        for forward in (model, compiled, compiled):
            ids = forward(ids, past_key_values=cache).logits[:, -1:].argmax(-1)

    return model, step


QUICK = (graph_breaks,)
OTHERS = (
    two_forward_passes,
    outer_checkpoint,
    compiled_optimizer,
    accumulation_with_no_marks,
    compiled_autograd,
    static_cache,
)
_VERBS = ["step"] * 5
for _disturbance in ("move", "profile", "fail", "run_eagerly", "disable", "move", "enable", "reset"):
    _VERBS += [_disturbance, "step", "step", "step"]
ACTIONS = [paths.Action(it) for it in _VERBS]


class Player:
    """Each public method is a verb."""

    def __init__(self, loop, engine):
        self.engine, self.retired = engine, []
        self.leaf, self.gradient = empty(1, requires_grad=True), empty(1)
        self.enable(None)
        self.model, self._step = loop()
        self.step(None)  # what a compile asks of the GPU depends on PyTorch's caches

    def step(self, _):
        try:
            self._step()
        finally:  # see `paths.Player.backward`
            torch.autograd.grad(self.leaf.view(1), self.leaf, self.gradient)
        return torch.cuda.default_generators[0].get_offset()

    def move(self, _):
        for weight in self.model.parameters():
            self.retired.append(weight.data)
            weight.data = weight.data.clone()

    def profile(self, action):
        with torch.autograd.profiler.profile():
            return self.step(action)

    def fail(self, action):
        with mock.patch.object(torch.cuda.CUDAGraph, "replay", side_effect=OSError), pytest.raises(OSError):
            self.step(action)

    def run_eagerly(self, action):
        with torch.compiler.set_stance("force_eager"):
            return self.step(action)

    def disable(self, _):
        tripguard.disable()

    def enable(self, _):
        if self.engine == "tripguard":
            tripguard.enable()

    def reset(self, _):
        torch.compiler.reset()


def _play(loop, engine):
    torch.manual_seed(0)
    before = tripguard._core.counters()["planned_replays"]
    with fresh_compiler("stock"), paths.no_collections():
        player = Player(loop, engine)
        observed = [paths.observe(player, it) for it in ACTIONS]
    assert (tripguard._core.counters()["planned_replays"] > before + 10) == (engine == "tripguard")
    errors = [it["result"] for it in observed if isinstance(it["result"], tuple)]
    assert not errors, engine
    return observed


def faults(loop):
    return paths.differences(functools.partial(_play, loop), ACTIONS)
