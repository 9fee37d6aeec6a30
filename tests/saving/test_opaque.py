"""An entry serves another rank or job only if its groups and meshes give the answers that it relies on."""

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg

pytestmark = pytest.mark.filterwarnings("error::tripguard.TripguardWarning")

PROGRAM = """
    import torch.distributed as dist
    group, second = dist.new_group({first}), dist.new_group({second})
    other = {other}
    mesh = dist.DeviceMesh("cpu", [0, 1])
    target = lambda x: x * 2 + {expression}
"""
# An expression, and the changes after which it has the same value, and another.
CASES = {
    "dist.get_world_size(group)": ({"rank": 1, "first": [1, 3]}, {"first": [0, 1, 2]}),
    "dist.get_world_size(group=group)": ({"first": [0, 3]}, {"first": [0]}),
    "group.size()": ({"first": [0, 3]}, {"first": [0]}),
    "dist.get_process_group_ranks(group)[1]": ({"rank": 1}, {"first": [0, 3]}),
    "dist.get_rank(group)": ({"rank": 1, "first": [0, 1]}, {"rank": 1, "first": [1, 2]}),
    "(group == other)": ({"second": [0, 3]}, {"other": "second"}),
    "mesh._is_current_rank_part_of_mesh()": ({"rank": 1}, {"rank": 2}),
}


@pytest.mark.parametrize("expression", CASES)
def test_what_a_group_or_a_mesh_has_answered_is_asked_again(job, expression):
    def run(rank=0, first=(0, 1), second=(0, 1), other="group"):
        dist.init_process_group("fake", rank=rank, world_size=4, store=fake_pg.FakeStore())
        try:
            values = {"first": list(first), "second": list(second), "other": other}
            return job.run(PROGRAM.format(**values, expression=expression), "eager")
        finally:
            dist.destroy_process_group()

    harmless, harmful = CASES[expression]
    assert run(rank=int("get_rank" in expression)).saved_entries == 1
    assert run(**harmless).traced == 0
    assert run(**harmful).traced == 1


def test_so_is_what_an_opaque_object_of_the_programs_has_answered(job):
    from torch._library import opaque_object

    class Scale(opaque_object.CustomClassBase):
        def __init__(self, factor):
            self.factor = factor

        def times(self, *, by):
            return self.factor * by

    opaque_object.register_custom_class(
        Scale, typ="symbolic", members={"times": opaque_object.MemberType.USE_REAL}
    )
    for factor, traced in ((2, 1), (2, 0), (3, 1)):
        module = job.start("target = lambda x, scale: x * scale.times(by=5)")
        assert torch.compile(module.target, backend="eager")(torch.ones(1), Scale(factor)) == factor * 5
        assert job.traced == traced


def test_a_loaded_entry_guards_the_job_of_the_process_that_has_loaded_it(job):
    def join(rank, other_groups=0):
        if dist.is_initialized():
            dist.destroy_process_group()
        dist.init_process_group("fake", rank=rank, world_size=4, store=fake_pg.FakeStore())
        for _ in range(other_groups):
            dist.new_group([0, 1, 2])
        return dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def answers(mesh):
        return compiled(x := torch.ones(1), mesh) == target(x, mesh)

    source = "target = lambda x, m: (x * m['tp'].get_local_rank(), m['tp'].get_group().group_name)"
    try:
        for other_groups, traced in ((0, 1), (1, 1), (0, 0)):
            compiled = torch.compile(target := job.start(source).target, backend="eager")
            assert answers(join(0, other_groups)) and job.traced == traced
        assert answers(join(0)) and job.traced == 0
        assert answers(join(1))
    finally:
        dist.destroy_process_group()
