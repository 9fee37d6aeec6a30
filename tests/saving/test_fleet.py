"""A fleet, in real processes: new machines, ranks under torchrun, and GPUs."""

import json
import socket
import sys
import tempfile

import pytest

from integration.harness import python
from null_gpu.stand_in import NullGpu, obstacle
from tripguard._dynamo.hooks import survey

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


@slow
@pytest.mark.parametrize("name", ["ddp", "fsdp2", "tensor_parallel"])
def test_four_ranks_compile_once(job, name):
    *waiters, compiler = sorted(run(job, name, "inductor", ranks=4), key=lambda it: it["traced"])
    assert compiler["traced"] and compiler["generated"] and waiters == [NOTHING_BUILT | {"result": None}] * 3
    assert on_a_new_machine(job, name, "inductor", ranks=4) == [NOTHING_BUILT | {"result": None}] * 4


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=slow)])
def test_the_rank_is_part_of_an_entry_only_if_the_compile_read_it(job, backend):
    first, second = (it["result"] for it in run(job, "reads_of_the_rank", backend, ranks=2))
    assert sorted(set(first) ^ set(second)) == sorted(READS_NO_RANK) and len({*first, *second}) == 13
    if backend == "inductor":
        assert [it["result"] for it in on_a_new_machine(job, "reads_of_the_rank", backend, ranks=2)] == [
            []
        ] * 2


@slow
@pytest.mark.parametrize("names_no_device", [False, True])
def test_tritons_kernels_are_carried(job, tmp_path, names_no_device):
    if reason := obstacle():
        pytest.skip(f"the null GPU {reason}")
    if names_no_device and survey.release() < 16:
        pytest.skip("PyTorch's guards name the device")

    def start(machine, device, options=(), **variables):
        (tmp_path / machine).mkdir()
        variables["TORCH_COMPILE_ON_ONE_RANK"] = str(int(names_no_device))
        words = command(job, "on_a_gpu", "inductor", device, options=options)
        done = NullGpu(tmp_path / machine).python(*words, variables=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-8000:]
        return reports(done.stdout)[0]

    cold = start("first", 0)
    warm = start("second", int(names_no_device), ["--frozen"], PATH=str(tmp_path / "none"))
    assert cold["traced"] and cold["unsaveable"] == [] and (warm["traced"], warm["generated"]) == (0, 0)
    assert [it for it in warm["programs"] if "--version" not in it and "'file'" not in it] == []
    assert len(warm["result"]) == len(cold["result"]) > 0
    if names_no_device:
        assert (
            warm["result"] == start("third", 1, ["--read-only"], TORCH_COMPILE_CACHE_KEY_TAG="miss")["result"]
        )
    else:
        assert warm["result"] == cold["result"]
