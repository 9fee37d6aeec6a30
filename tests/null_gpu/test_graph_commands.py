"""Programs that capture CUDA graphs, run whole on the null GPU."""

import json
import subprocess
import textwrap

import pytest

from .stand_in import HERE

PROGRAM = """
import multiprocessing, torch

def serve():
    model, x = torch.nn.Linear(8, 8, device="cuda"), torch.zeros(4, 8, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph):
        model(x)
    for step in range(5):
        if step == 2:
            model.bias.data = model.bias.data.clone()
        graph.replay()
    print("served")

if __name__ == "__main__":
    worker = multiprocessing.get_context("fork").Process(target=serve)
    worker.start()
    worker.join()
"""


@pytest.fixture
def command(gpu, tmp_path):
    def run(*arguments):
        (tmp_path / "job.py").write_text(textwrap.dedent(PROGRAM))
        return gpu.python(
            "-m", "tripguard", *arguments, "job.py", cwd=tmp_path, capture_output=True, text=True
        )

    return run


def test_run_guards_the_graphs_of_a_worker_that_never_compiles(command):
    done = command("run", "--cuda-graphs")
    assert "tripguard.StaleGraphError" in done.stderr and "model.bias" in done.stderr and done.stdout == ""


@pytest.mark.slow
def test_run_leaves_them_alone_by_default(command):
    assert command("run").stdout == "served\n"


def test_an_audit_counts_stale_replays(command, tmp_path):
    done = command("audit", "--json", "out.json")
    assert (done.returncode, done.stdout) == (1, "served\n"), done.stderr
    assert "CUDA graph (job.py:7): 3 stale replays, from replay 3 to replay 5" in done.stderr
    report = json.loads((tmp_path / "out.json").read_text())
    assert (report["calls"], report["stale_calls"]) == (5, 3)
    assert [it["source"] for it in report["findings"][0]["changes"]] == ["model.bias"]


def test_the_example_server(gpu):
    done = gpu.python(HERE.parents[1] / "examples/decoding_server.py", stdout=subprocess.PIPE, text=True)
    first, *error, last = done.stdout.splitlines()
    assert first == "After a reload in place, 0 graphs were captured again."
    assert "self.model.head.weight" in error[2]
    assert last == "After a reload with assign=True, 3 graphs were captured again."
