"""What the code has asked of a process group is guarded, since the next call may bring another group."""

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from torch._inductor.utils import fresh_cache
from torch.distributed import distributed_c10d as c10d
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed import fake_pg

import tripguard
from tripguard._dynamo.hooks import survey

QUESTIONS = {
    "get_world_size": lambda x, group: x * dist.get_world_size(group),
    "get_rank": lambda x, group: x * dist.get_rank(group=group),
    "get_process_group_ranks": lambda x, group: x * dist.get_process_group_ranks(group)[0],
    "size": lambda x, group: x * group.size(),
    "rank": lambda x, group: x * group.rank(),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_another_group_recompiles_only_if_its_answer_differs(stock, name):
    if survey.release() < 14:
        pytest.skip("a group's methods are followed from PyTorch 2.14 on")
    tripguard.enable()
    dist.init_process_group("fake", rank=1, world_size=4, store=fake_pg.FakeStore())
    try:
        function, x, before = QUESTIONS[name], torch.ones(1), tripguard.stats().entries
        compiled = torch.compile(function, backend="eager")
        for ranks, entries in (([0, 1], 1), ([0, 1], 1), ([1, 2, 3], 2)):
            group = dist.new_group(ranks)
            assert compiled(x, group) == function(x, group) and tripguard.stats().entries - before == entries
    finally:
        dist.destroy_process_group()


@pytest.fixture
def restart(stock):
    """Makes the default group anew, as an elastic job does, and gives a mesh over it."""

    def start(rank=0, size=4, other_groups=0):
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("fake", rank=rank, world_size=size, store=fake_pg.FakeStore())
        for _ in range(other_groups):
            dist.new_group([0, 1, 2])
        return dist.init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("dp", "tp"))

    if survey.release() < 13:
        pytest.skip("stock itself recompiles for each new group")
    tripguard.enable()
    yield start
    dist.destroy_process_group()


# A question, and what changes its answer.
OF_A_MESH = {
    "get_rank": (lambda mesh: mesh.get_rank(), {"rank": 3}),
    "get_local_rank": (lambda mesh: mesh.get_local_rank(mesh_dim="tp"), {"rank": 3}),
    "get_coordinate": (lambda mesh: mesh.get_coordinate()[0], {"rank": 3}),
    "size": (lambda mesh: mesh.size(1), {"size": 8}),
    "a slice's rank": (lambda mesh: mesh["tp"].get_local_rank(), {"rank": 3}),
    "a slice's group": (lambda mesh: dist.get_rank(mesh["tp"].get_group()), {"rank": 3}),
    "the name of that": (lambda mesh: mesh["tp"].get_group().group_name, {"other_groups": 1}),
    "a size by name": (lambda _: c10d._get_group_size_by_name("0"), {"size": 8}),
    "a tag": (lambda mesh: c10d._get_group_tag(mesh.get_group("tp")), {"other_groups": 1}),
}


@pytest.mark.filterwarnings("error::tripguard.TripguardWarning")
@pytest.mark.parametrize("name", OF_A_MESH)
def test_another_mesh_recompiles_only_if_its_answer_may_differ(restart, name):
    (question, change), before = OF_A_MESH[name], tripguard.stats().entries
    compiled = torch.compile(lambda x, mesh: (x * 2, question(mesh)), backend="eager")
    for job, entries in (({}, 1), ({}, 1), (change, 2)):
        mesh = restart(**job)
        assert compiled(torch.ones(1), mesh)[1] == question(mesh)
        assert tripguard.stats().entries - before == entries


def test_groups_that_become_one_recompile(restart):
    mesh, before = restart(), tripguard.stats().entries
    first, second = mesh.get_all_groups()
    compiled = torch.compile(lambda x, one, other: x * (one == other), backend="eager")
    for groups, entries in (((first, second), 1), ((second, first), 1), ((first, first), 2)):
        assert compiled(torch.ones(1), *groups) == (groups[0] is groups[1])
        assert tripguard.stats().entries - before == entries


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_dtensor_is_split_for_the_rank_that_the_process_now_has(restart, backend):
    compiled = torch.compile(lambda x: x.redistribute(placements=[Shard(0)]).to_local() + 0, backend=backend)
    before = tripguard.stats().entries
    with fresh_cache():
        for rank, entries in ((0, 1), (0, 1), (1, 2)):
            whole = DTensor.from_local(torch.arange(2.0), restart(rank)["tp"], [Replicate()])
            assert compiled(whole).tolist() == [rank] and tripguard.stats().entries - before == entries
