"""Real jobs for `test_fleet.py`. Each checks itself against eager code, and reports what its process did."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters

import tripguard
from tripguard._dynamo.saving import events


class Layers(nn.Sequential):
    def forward(self, x):  # Dynamo starts only at code of the user's
        return super().forward(x)


@torch.library.custom_op("fleet::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)
twice.register_autograd(lambda _, gradient: gradient * 2)


def layers(width=8):
    torch.manual_seed(0)
    return Layers(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width))


def compare(compiled, eager, x, parameters=None):
    """Check the results, and the gradients of `parameters`, which is a list for each of the two."""
    for _ in range(4):
        results = compiled(x), eager(x)
        torch.testing.assert_close(*results)
        for result in results if parameters else ():
            result.square().sum().backward()
    if parameters:
        local = lambda it: it.to_local() if hasattr(it, "to_local") else it  # noqa: E731
        torch.testing.assert_close(*([local(it.grad) for it in each] for each in parameters))


def alone(backend):
    """Each kind of entry that has kernels."""
    x, models = torch.ones(4, 8), (layers(), layers())
    for function, trains in (
        (lambda model, x: model(x).sin(), True),
        (lambda model, x: twice(model(x)).cos(), True),  # a load calls the backend
        (lambda model, x: model(x).exp(), False),  # its backward graph never runs
    ):
        runners = [torch.compile(function, backend=backend), function]
        runners = [lambda x, run=run, it=it: run(it, x) for run, it in zip(runners, models, strict=True)]
        compare(*runners, x, trains and [list(it.parameters()) for it in models])


def wrapped(_backend):
    function = lambda x: x.sin() + 1  # noqa: E731
    compare(torch.compile(function, options={"cpp_wrapper": True}), function, torch.ones(9))


def multiplies(_backend):
    """Returns whether that has taken Inductor's compiler, which a program may still use without an import."""
    x, weight = torch.ones(2, 2), torch.ones(2, 2, requires_grad=True)
    functions = [torch.compile(it) for it in (lambda x: x @ weight, lambda x: x @ x)]
    torch.autograd.grad(functions[0](x), weight, x), functions[1](x)
    was_imported, config = "torch._inductor.lowering" in sys.modules, functions[0].get_compiler_config()
    torch._inductor.select_algorithm.extern_kernels.mm = lambda *_, out: out.fill_(7)
    assert functions[1](x).sum() == 28 and config == torch.compile(torch.neg).get_compiler_config()
    return was_imported


def tunes(_backend):
    """As one of two ranks on the null GPU. Returns how many configs were timed, and the last launches."""
    from torch._inductor.runtime.triton_heuristics import CachingAutotuner
    from torch.testing._internal.distributed import fake_pg

    from null_gpu.stand_in import take_log

    from .triton_kernel import doubled

    def prefer_many_warps(_kernel, launcher, *_, **__):
        timed.append(launcher)
        return 1 / launcher.config.num_warps

    dist.init_process_group("fake", rank=0, world_size=2, store=fake_pg.FakeStore())
    timed, CachingAutotuner.bench = [], prefer_many_warps
    searches = {"coordinate_descent_tuning": True}
    functions = [torch.compile(it, options=searches) for it in (lambda x: x.sin(), lambda x: twice(x).cos())]
    functions += [torch.compile(doubled), torch.compile(lambda x: x.exp() * dist.get_world_size())]
    for _ in range(2):
        take_log()
        for function in functions:
            function(torch.ones(4096, device="cuda"))
    return len(timed), [it for it in take_log() if "triton" in it or "double" in it]


def on_a_gpu(_backend, device="0"):
    """On the null GPU, which computes nothing. Returns the kernels that were launched."""
    from null_gpu.stand_in import take_log

    torch.cuda.set_device(int(device))
    model, x = layers().cuda(), torch.ones(4, 8, device="cuda")
    functions = [torch.compile(it) for it in (lambda x: model(x).softmax(0), lambda x: twice(model(x)).cos())]
    for _ in range(2):
        take_log()
        for function in functions:
            (result := function(x)).sum().backward()
            assert result.device == x.device
    return [it for it in take_log() if "triton" in str(it)]


def train_on_ranks(backend, prepare):
    models = [prepare(layers()) for _ in range(2)]
    torch.manual_seed(dist.get_rank() * (prepare is not split))
    parameters = [list(it.parameters()) for it in models]
    compare(torch.compile(models[0], backend=backend), models[1], torch.randn(2, 4, 8), parameters)


def ddp(backend):
    train_on_ranks(backend, nn.parallel.DistributedDataParallel)


def fsdp2(backend):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    train_on_ranks(backend, lambda it: fully_shard(it, mesh=mesh))


def split(model):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(model, dist.init_device_mesh("cpu", (dist.get_world_size(),)), plan)


def tensor_parallel(backend):
    train_on_ranks(backend, split)


def reads_of_the_rank(backend):
    """Each way to learn the rank, between collectives. Returns which functions this rank has traced."""
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    mesh, group = dist.init_device_mesh("cpu", (dist.get_world_size(),)), dist.new_group()
    x, (alone_in, _) = torch.arange(8.0), dist.new_subgroups(1)
    opaque = torch.compiler.allow_in_graph(lambda x: x + dist.get_rank())

    uneven = distribute_tensor(torch.ones(dist.get_world_size() + 1), mesh, [Shard(0)])

    def summed(x):
        dist.all_reduce(x := x + 1, group=group)
        return x

    def sharded(x):
        whole = DTensor.from_local(x, mesh, [Replicate()])
        return whole.redistribute(mesh, [Shard(0)]).to_local() + 1

    functions = {
        "a collective": summed,  # first, since Inductor's first compile changes what its guards read
        "nothing": lambda x: x + 1,
        "the size": lambda x: x + dist.get_world_size(),
        "a DTensor": lambda x: DTensor.from_local(x, mesh, [Replicate()]) + 1,
        "get_rank": lambda x: x + dist.get_rank(),
        "a group": lambda x: x + dist.get_rank(group),
        "a group's method": lambda x: x + group.rank(),
        "a mesh": lambda x: x + mesh.get_local_rank(),
        "a coordinate": lambda x: x + mesh.get_coordinate()[0],
        "a mesh's attribute": lambda x: x + mesh._coordinate_on_dim[0],
        "its own group": lambda x: x + dist.get_process_group_ranks(alone_in)[0],
        "untraced code": lambda x: opaque(x),
        "the backend": sharded,
        "uneven shards": lambda x: torch.ones_like(uneven).view(-1, 1).to_local().sum() + x,
    }
    traced = []
    for name, function in functions.items():
        before = tripguard.stats().entries
        results = [it(x) for it in (torch.compile(function, backend=backend), function)]
        if name == "a DTensor":  # its mesh must be this rank's
            results = [it.redistribute(it.device_mesh, [Shard(0)]).to_local() for it in results]
        torch.testing.assert_close(*results, msg=name)
        traced += [name] * (tripguard.stats().entries > before)
    return traced


if __name__ == "__main__":
    said, programs = [], []
    events.listeners.append(lambda _, event: event.kind == "unsaveable" and said.extend(event.reasons))
    sys.addaudithook(
        lambda event, given: event == "subprocess.Popen" and programs.append(str(given[1])[:200])
    )
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    result = globals()[sys.argv[1]](*sys.argv[2:])
    report = {
        "traced": counters["stats"]["unique_graphs"],
        "generated": counters["inductor"]["fxgraph_cache_miss"]
        + counters["inductor"]["fxgraph_cache_bypass"],
        "programs": programs,
        "unsaveable": said,
        "result": result,
    }
    os.write(1, f"report {json.dumps(report)}\n".encode())  # at once, since ranks share the pipe
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
