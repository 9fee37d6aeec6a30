"""Restarts in real processes, which differ in their addresses and in their hash seed."""

import concurrent.futures
import json
import sys

import pytest

from integration.harness import python
from mutations import restarts


def run(job, seed, *arguments, **environment):
    command = ["-m", "tripguard", "run", "--cache", job.folder, "-m", "saving.jobs", *arguments]
    return json.loads(python(*command, PYTHONHASHSEED=str(seed), **environment).splitlines()[-1])


@pytest.mark.parametrize(
    "arguments", [["eager"], pytest.param(["inductor", "distilgpt2"], marks=pytest.mark.slow)], ids=" ".join
)
def test_generate_starts_without_tracing(job, arguments):
    pytest.importorskip("transformers")
    traced, said = run(job, 1, "generate", *arguments)
    assert traced > 1 and said == []
    assert run(job, 2, "generate", *arguments) == [0, []]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_two_ranks_compile_once_and_start_without_tracing(job, tmp_path, backend):
    def launch(seed):
        def rank(number):
            interface = "lo0" if sys.platform == "darwin" else "lo"
            store = tmp_path / f"store{seed}"
            return run(job, seed, "ddp", backend, store, RANK=str(number), GLOO_SOCKET_IFNAME=interface)

        with concurrent.futures.ThreadPoolExecutor(2) as pool:
            return list(pool.map(rank, range(2)))

    assert sum(bool(traced) for traced, _ in launch(1)) == 1
    assert launch(2) == [[0, []]] * 2


@pytest.mark.parametrize("every", [40, pytest.param(1, marks=pytest.mark.slow)])
def test_mutations_across_a_restart(job, every):
    verdicts = list(restarts.verdicts("--every", str(every)))
    assert [(name, problem) for name, problem, _ in verdicts if problem] == []
    assert sum(reason is None for *_, reason in verdicts) >= 0.8 * len(verdicts) > 0
