"""Real jobs for `test_processes.py`. Each checks itself against eager code, and prints what it traced."""

import copy
import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters

from tripguard._dynamo.saving import events


class Layers(nn.Sequential):
    def forward(self, x):  # Dynamo starts only at code of the user's
        return super().forward(x)


def ddp(backend, store):
    """The model fills several buckets, so Dynamo splits its graph."""
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=int(os.environ["RANK"]))
    model = Layers(*(nn.Linear(512, 512) if it % 2 else nn.Tanh() for it in range(6)))
    models = [nn.parallel.DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1) for _ in range(2)]
    runners = torch.compile(models[0], backend=backend), models[1]
    for _ in range(4):
        x = torch.randn(4, 512) + dist.get_rank()
        for run in runners:
            run(x).square().mean().backward()
    torch.testing.assert_close(*([it.grad for it in each.parameters()] for each in models))
    dist.destroy_process_group()


def generate(backend, name=None):
    import transformers

    config = transformers.GPT2Config(
        n_layer=1, n_embd=16, n_head=2, vocab_size=64, bos_token_id=0, eos_token_id=0
    )
    kind = transformers.GPT2LMHeadModel
    model = (kind.from_pretrained(name) if name else kind(config)).eval()
    options = {
        "inputs": torch.tensor([[5, 6, 7]]),
        "max_new_tokens": 6,
        "do_sample": False,
        "pad_token_id": 1,
    }
    expected = model.generate(**options)
    model.forward = torch.compile(model.forward, backend=backend)
    assert torch.equal(model.generate(**options), expected)


if __name__ == "__main__":
    said = []
    events.listeners.append(lambda _, event: said.extend(event.reasons))
    globals()[sys.argv[1]](*sys.argv[2:])
    print(json.dumps([counters["stats"]["unique_graphs"], said]))
