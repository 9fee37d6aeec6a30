"""Frozen and read-only jobs, the log, and an image for another user."""

import logging
import multiprocessing
import os
import subprocess
import tempfile

import pytest

torch = pytest.importorskip("torch")

import tripguard
from tripguard._cli import main

from .test_folder import OTHER, PLAIN, warnings_of
from .test_traces import frames_shown_to_dynamo

SCALED = "SCALE = {}\ndef target(x):\n    return x * SCALE"
BREAKS = """
    def no_tensor(count):
        torch._dynamo.graph_break()
        return count + 1

    def target(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x * no_tensor(1)
"""


def state(folder):
    return {it: it.stat().st_mtime_ns for it in (folder, *folder.rglob("*"))}


def test_a_complete_cache_serves_a_frozen_job_and_is_left_alone(job):
    before = state(job.run(BREAKS).folder)
    assert job.run(BREAKS, frozen=True).traced == 0 and job.loaded_entries > 1
    assert warnings_of(lambda: job.run(OTHER, read_only=True)) == [] and job.traced == 1
    assert state(job.folder) == before


@pytest.mark.parametrize("options", [{}, {"fullgraph": True}])
@pytest.mark.parametrize("suppresses", [False, True])
def test_the_error_names_the_function_and_the_change(job, suppresses, options):
    with torch._dynamo.config.patch(suppress_errors=suppresses):
        job.run(SCALED.format(2), options=options)
        module = job.start(SCALED.format(3), frozen=True)
        compiled = torch.compile(module.target, backend="aot_eager", **options)
        for _ in range(10):  # more than the recompile limit
            with pytest.raises(tripguard.FrozenError, match=r"target \(program.py:3\).*SCALE: 2 -> 3"):
                compiled(torch.ones(4))
        module.SCALE = 2
        assert compiled(torch.ones(4)).sum() == 8 and (job.traced, job.loaded_entries) == (0, 1)


def test_the_error_names_other_causes(job, tmp_path):
    job.run(PLAIN)
    for source, backend, cause in (
        (OTHER, "aot_eager", "has no entry"),
        (PLAIN, "eager", "the backend: aot_eager -> eager"),
        (PLAIN, lambda graph, _: graph, "only the backends"),
    ):
        with pytest.raises(tripguard.FrozenError, match=cause):
            job.run(source, backend, frozen=True)
    with pytest.raises(tripguard.FrozenError, match="No such file"):
        tripguard.enable(cache=tmp_path / "absent", frozen=True)
    with pytest.raises(tripguard.FrozenError, match="strict"):
        tripguard.enable(cache=job.folder, frozen=True, strict=False)
    with pytest.raises(ValueError, match="needs a cache"):
        tripguard.enable(frozen=True)


UNSAVEABLE = "def target(x):\n    return x + id(target) % 1"


def test_the_error_names_the_line_that_the_bake_could_not_save(job, tmp_path, monkeypatch):
    assert job.run(UNSAVEABLE).unsaveable_entries == 1 and job.files() == []
    monkeypatch.setenv("TRIPGUARD_CACHE_KEY", "one secret")
    url = f"file://{tmp_path}/store"
    assert main(["cache", "copy", str(job.folder), url]) == 0
    monkeypatch.setenv("TRIPGUARD_CACHE_LOCAL", str(tmp_path / "local"))
    for cache in (job.folder, url):
        with pytest.raises(
            tripguard.FrozenError, match=r"could not save it, because of program\.py:3\. Move"
        ):
            job.run(UNSAVEABLE, cache=cache, frozen=True)
    assert main(["cache", "clear", str(job.folder)]) == 0 and list(job.folder.iterdir()) == []


GIVES_UP = """
    def target(x):
        x = x + id(target) % 1 if USES_AN_ADDRESS else x
        for _ in range(2):
            x = x.sin()
            if IS_LOUD:
                torch._dynamo.graph_break()
        return x

    USES_AN_ADDRESS, IS_LOUD = True, {}
"""


@pytest.mark.parametrize("suppresses", [False, True])
def test_a_frame_that_dynamo_gives_up_on_passes_though_its_guards_cannot_be_saved(job, suppresses):
    with torch._dynamo.config.patch(suppress_errors=suppresses):
        assert job.run(GIVES_UP.format(True)).files() == []
        assert job.run(GIVES_UP.format(True), frozen=True).traced == 0
        with pytest.raises(tripguard.FrozenError, match="target"):
            job.run(GIVES_UP.format(False), frozen=True)
        assert job.entries == 0


def test_a_frame_is_given_up_on_for_good_whatever_objects_it_has_met(job):
    source = """
        def target(x, steps):
            return x if steps is not None else -x

        run = lambda it: it(torch.ones(2), (step for step in range(2)))
    """
    assert len(job.run(source).files()) == 1
    assert frames_shown_to_dynamo(lambda: job.run(source, frozen=True)) == 0


def test_a_backward_graph_that_the_bake_never_ran_is_named_and_then_added(job):
    from torch._inductor.utils import fresh_cache

    forward = "target = nn.Linear(4, 4, bias=False)\nrun = lambda it: it(torch.ones(2, 4))"
    both = f"{forward}\nrun = lambda it, run=run: torch.autograd.grad(run(it).sum(), target.weight)"
    with fresh_cache():
        job.run(forward, "inductor")
    with fresh_cache(), pytest.raises(tripguard.FrozenError, match="backward graph"):
        job.run(both, "inductor", frozen=True)
    for frozen in (False, True):
        with fresh_cache():
            assert job.run(both, "inductor", frozen=frozen).traced == 0


def test_an_empty_graph_is_saved(job):
    assert job.run("target = lambda x: x + 0", "inductor").saved_entries == 1
    assert job.run("target = lambda x: x + 0", "inductor", frozen=True).loaded_entries == 1


def test_each_hit_miss_and_key_is_logged(job, caplog):
    with caplog.at_level(logging.DEBUG, "tripguard"):
        job.run(SCALED.format(2)).run(SCALED.format(2)).run(SCALED.format(3))
    said = [
        it.getMessage()
        for it in caplog.records
        if it.levelno == logging.INFO and it.name == "tripguard.cache"
    ]
    assert [it.split()[1].rstrip(",") for it in said] == ["miss", "saved", "hit", "miss", "saved"]
    key = job.files()[0].parts[-4]
    assert all(key in it for it in said) and "SCALE: 2 -> 3" in said[3] and "PyTorch's version" in caplog.text


def test_a_frame_with_no_tensor_is_no_miss(job, caplog):
    helper = "def helper():\n    for _ in range(2):\n        print(end='')\n"
    with caplog.at_level(logging.INFO, "tripguard"):
        job.run(f"{helper}def target(x):\n    helper()\n    return x + 1")
    assert "target: miss" in caplog.text and "helper" not in caplog.text


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_an_image_that_root_has_baked_serves_another_user(job):
    def as_nobody(is_shared):
        os.setgid(65534), os.setuid(65534)
        if is_shared:
            assert warnings_of(lambda: job.run(PLAIN, "eager")) == [] and job.loaded_entries == 1
        else:
            assert "chmod -R a+rX" in warnings_of(lambda: tripguard.enable(cache=job.folder))[0]

    with tempfile.TemporaryDirectory() as name:
        job.folder = type(job.folder)(name)
        job.run(PLAIN, "eager").run(PLAIN, "eager")
        for is_shared in (False, True):
            (
                process := multiprocessing.get_context("fork").Process(target=as_nobody, args=[is_shared])
            ).start()
            process.join()
            assert process.exitcode == 0
            subprocess.run(["chmod", "-R", "a+rX", name], check=True)
