"""What the code has asked of a process group is guarded, since the next call may bring another group."""

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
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
