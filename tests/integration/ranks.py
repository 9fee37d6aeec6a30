"""What each rank of `test_distributed.py` runs. It writes each program's outcome to a file of its own."""

import datetime
import json
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from .harness import compare


class Block(nn.Module):
    def __init__(self, hidden=16):
        super().__init__()
        self.up = nn.Linear(8, hidden)
        self.down = nn.Linear(hidden, 8)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def blocks(hidden=16):
    return nn.Sequential(Block(hidden), Block(hidden))


def mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),))


def training_step(model, *, same_batch=False, rate=0.05):
    optimizer = torch.optim.SGD(model.parameters(), lr=rate, foreach=False)

    def step():
        loss = model(torch.randn(4, 8) + (0 if same_batch else dist.get_rank())).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def ddp(run):
    """The model fills several buckets, so Dynamo splits its graph."""
    model = nn.parallel.DistributedDataParallel(blocks(hidden=20_000), bucket_cap_mb=1)
    step = training_step(run.compile(model), rate=1e-5)
    run.settle(step)
    with model.no_sync():
        run.settle(step)


def fsdp2(run):
    model, devices = blocks(), mesh()
    for block in model:
        run.compile_in_place(block)
        fully_shard(block, mesh=devices)
    fully_shard(model, mesh=devices)
    run.settle(training_step(model))


def fsdp2_compiled_whole(run):
    model, devices = blocks(), mesh()
    for part in (*model, model):
        fully_shard(part, mesh=devices)
    run.settle(training_step(run.compile(model)))


def tensor_parallel(run):
    model = parallelize_module(Block(), mesh(), {"up": ColwiseParallel(), "down": RowwiseParallel()})
    run.settle(training_step(run.compile(model, fullgraph=True), same_batch=True))


def guard_collectives(run):
    """One rank alone meets a new size, and the other has to compile with it."""
    compiled = run.compile(Block(), dynamic=False)
    before = torch.compiler.set_enable_guard_collectives(True)
    try:
        for rows in (2, 2 + dist.get_rank()):
            run.settle(lambda rows=rows: compiled(torch.randn(rows, 8)))
    finally:
        torch.compiler.set_enable_guard_collectives(before)


def main(folder, names):
    store = f"file://{folder / 'store'}"
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", store, datetime.timedelta(minutes=3), ranks, rank)
    for name in names:
        try:
            runs = compare(globals()[name], backend="aot_eager")
            outcome = {"graphs": {mode: run.graphs for mode, run in runs.items()}}
        except Exception:
            outcome = {"error": traceback.format_exc()}
        (folder / f"{name}.{rank}").write_text(json.dumps(outcome))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
