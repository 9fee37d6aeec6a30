"""A fleet, in real processes: new machines, ranks under torchrun, and GPUs."""

import json
import socket
import sys
import tempfile

import pytest

from integration.harness import python
from null_gpu.stand_in import NullGpu, obstacle
from tripguard._dynamo.hooks import survey
from tripguard._dynamo.saving.archives import Archive
from tripguard._dynamo.saving.folder import Folder

slow = pytest.mark.slow
NOTHING_BUILT = {"traced": 0, "generated": 0, "programs": [], "unsaveable": []}
READS_NO_RANK = ["nothing", "the size", "a collective", "a DTensor"]


def command(job, *arguments, options=(), ranks=0):
    launcher = []
    if ranks:
        with socket.create_server(("127.0.0.1", 0)) as free:
            launcher = [
                "-m",
                "torch.distributed.run",
                "--nproc-per-node",
                ranks,
                "--master-addr",
                "127.0.0.1",
            ]
            launcher += ["--master-port", free.getsockname()[1]]
    start = ["-m", "tripguard", "run", "--cache", job.folder, *options]
    return [*start, *launcher, "-m", "saving.fleet_jobs", *arguments]


def reports(output):
    return [json.loads(it.removeprefix("report ")) for it in output.splitlines() if it.startswith("report ")]


def run(job, *arguments, **settings):
    return on_a_new_machine(job, *arguments, has_a_compiler=True, **settings)


def on_a_new_machine(job, *arguments, has_a_compiler=False, **settings):
    with tempfile.TemporaryDirectory() as empty:
        variables = {"TORCHINDUCTOR_CACHE_DIR": empty, **({} if has_a_compiler else {"PATH": empty})}
        variables["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        options = [] if has_a_compiler else ["--frozen"]
        return reports(python(*command(job, *arguments, options=options, **settings), **variables))


@slow
@pytest.mark.parametrize("name", ["alone", "wrapped"])
def test_a_machine_with_only_the_cache_runs_no_program(job, name):
    assert run(job, name, "inductor")[0]["programs"]
    assert on_a_new_machine(job, name, "inductor") == [NOTHING_BUILT | {"result": None}]


def test_a_load_does_without_inductors_compiler(job):
    assert run(job, "multiplies", "inductor")[0]["result"]
    assert on_a_new_machine(job, "multiplies", "inductor") == [NOTHING_BUILT | {"result": False}]


@slow
@pytest.mark.parametrize("name", ["ddp", "fsdp2", "tensor_parallel"])
def test_four_ranks_compile_once(job, name):
    *waiters, compiler = sorted(run(job, name, "inductor", ranks=4), key=lambda it: it["traced"])
    assert compiler["traced"] and compiler["generated"] and waiters == [NOTHING_BUILT | {"result": None}] * 3
    assert on_a_new_machine(job, name, "inductor", ranks=4) == [NOTHING_BUILT | {"result": None}] * 4


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=slow)])
def test_the_rank_is_part_of_an_entry_only_if_the_compile_read_it(job, backend):
    first, second = (it["result"] for it in run(job, "reads_of_the_rank", backend, ranks=2))
    assert sorted(set(first) ^ set(second)) == sorted(READS_NO_RANK) and len({*first, *second}) == 14
    if backend == "inductor":
        assert [it["result"] for it in on_a_new_machine(job, "reads_of_the_rank", backend, ranks=2)] == [
            []
        ] * 2


def on_the_null_gpu(job, folder, *arguments, options=(), **variables):
    if reason := obstacle():
        pytest.skip(f"the null GPU {reason}")
    folder.mkdir()
    if "--frozen" in options:  # no compiler, and no home for Triton's own cache
        variables |= {"PATH": str(folder / "none"), "HOME": "/dev/null"}
    gpu = NullGpu(folder)
    del gpu._variables["TRITON_CACHE_DIR"]
    done = gpu.python(
        *command(job, *arguments, options=options), variables=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-8000:]
    (report,) = reports(done.stdout)
    if "--frozen" in options:
        assert (report["traced"], report["generated"]) == (0, 0)
        assert [it for it in report["programs"] if "--version" not in it and "'file'" not in it] == []
    assert report["unsaveable"] == []
    return report["result"]


@slow
@pytest.mark.parametrize("names_no_device", [False, True])
def test_tritons_kernels_are_carried(job, tmp_path, names_no_device):
    if names_no_device and survey.release() < 16:
        pytest.skip("PyTorch's guards name the device")

    def start(machine, device, **settings):
        settings["TORCH_COMPILE_ON_ONE_RANK"] = str(int(names_no_device))
        return on_the_null_gpu(job, tmp_path / machine, "on_a_gpu", "inductor", device, **settings)

    cold, warm = start("first", 0), start("second", int(names_no_device), options=["--frozen"])
    assert len(warm) == len(cold) > 0
    if names_no_device:
        assert warm == start("third", 1, options=["--read-only"], TORCH_COMPILE_CACHE_KEY_TAG="miss")
    else:
        assert warm == cold


@slow
def test_tuning_is_carried_with_the_binaries_that_it_has_added(job, tmp_path):
    def start(machine, *options):
        return on_the_null_gpu(job, tmp_path / machine, "tunes", "inductor", options=options)

    timed, launches = start("first")
    assert timed and launches and start("second", "--frozen") == [0, launches]
    for file in job.files():
        cache, name = Folder(job.folder), str(file.relative_to(job.folder))
        manifest, parts = cache.read(name)
        manifest["blobs"] = {part: it for part, it in manifest["blobs"].items() if "binary of" not in part}
        cache.write(name, Archive(manifest, parts.inline))
    with pytest.raises(
        AssertionError, match=r"FrozenError.*<lambda>.*would have the Triton kernel \w+ built"
    ):
        start("third", "--frozen")
