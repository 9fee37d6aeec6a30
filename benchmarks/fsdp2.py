"""Times what torch.compile adds to a training step under FSDP2, which rewrites parameters on every step.

Each block is compiled and then sharded. The clock runs from each block's last pre-hook to its first
post-hook, and the backend replays its outputs, so communication and arithmetic are left out. Every rank does
the same to its modules, so one is enough: PyTorch's fake process group stands in for a second.
"""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import tripguard
from engines import ReplayBackend, Worker, select_engine

ENGINES = ("stock", "strict", "tripguard")
WIDTH = 16
WARM_UP_STEPS = 24
STEPS_PER_ROUND = 5
ROUNDS = 9


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in range(2))
        self.attention = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH, bias=False) for name in "qkvo"})
        self.mlp = nn.ModuleDict(
            {name: nn.Linear(WIDTH, WIDTH, bias=False) for name in ("gate", "up", "down")}
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self.norms[0](x)
        heads = [self.attention[name](hidden) for name in "qkv"]
        x = x + self.attention["o"](nn.functional.scaled_dot_product_attention(*heads))
        hidden = self.norms[1](x)
        return x + self.mlp["down"](nn.functional.silu(self.mlp["gate"](hidden)) * self.mlp["up"](hidden))


class Subject:
    def __init__(self, engine: str, layers: int) -> None:
        select_engine(engine)
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        mesh = init_device_mesh("cpu", (2,))
        self.backend, self.nanoseconds = ReplayBackend(), 0
        self.model = nn.Sequential(*(Block() for _ in range(layers)))
        for block in self.model:
            block.forward = torch.compile(block.forward, backend=self.backend)
            fully_shard(block, mesh=mesh)
            block.register_forward_pre_hook(self.start)
            block.register_forward_hook(self.stop, prepend=True)
        fully_shard(self.model, mesh=mesh)
        for _ in range(WARM_UP_STEPS):
            self.step()
        self.settled = tripguard.stats()

    def start(self, *_: object) -> None:
        self.nanoseconds -= time.perf_counter_ns()

    def stop(self, *_: object) -> None:
        self.nanoseconds += time.perf_counter_ns()

    def step(self) -> float:
        self.nanoseconds = 0
        self.model(torch.ones(1, 4, WIDTH, requires_grad=True)).sum().backward()
        self.model.zero_grad()
        return self.nanoseconds / 1000

    def round(self) -> float:
        compiles = self.backend.compiles
        times = [self.step() for _ in range(STEPS_PER_ROUND)]
        assert self.backend.compiles == compiles, "recompiled in the steady state"
        return statistics.median(times)

    def summary(self) -> str:
        now, then = tripguard.stats(), self.settled
        if not now.checks:
            return ""
        share = (now.fast_checks - then.fast_checks) / (now.checks - then.checks)
        return f"fast {share:.1%}, {now.fallback_entries} fallbacks"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    layers = parser.parse_args().layers
    workers = {engine: Worker(Subject, engine, layers) for engine in ENGINES}
    rounds = [{engine: worker.ask("round") for engine, worker in workers.items()} for _ in range(ROUNDS)]
    for engine, worker in workers.items():
        microseconds = statistics.median(times[engine] for times in rounds)
        speedup = statistics.median(times["stock"] / times[engine] for times in rounds)
        print(f"{engine:10} {microseconds:8.1f} us a step {speedup:5.1f}x   {worker.ask('summary')}")
        worker.close()


if __name__ == "__main__":
    main()
