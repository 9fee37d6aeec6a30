"""Two ranks under torchrun, on gloo over loopback."""

import json
import socket
import sys

import pytest
import torch

from .harness import python

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed"),
]


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """One launch serves all the tests that were selected."""
    programs = [it.callspec.params["program"] for it in request.session.items if it.path == request.path]
    folder = tmp_path_factory.mktemp("ranks")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = [
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        "--local-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    worker = ["-m", "integration.ranks", folder, *programs]
    python("-m", "torch.distributed.run", *launch, *worker, GLOO_SOCKET_IFNAME=loopback)
    return folder


@pytest.mark.parametrize(
    "program", ["ddp", "fsdp2", "fsdp2_compiled_whole", "tensor_parallel", "guard_collectives"]
)
def test_ranks_agree_with_eager_and_with_each_other(outcomes, program):
    first, second = (json.loads((outcomes / f"{program}.{rank}").read_text()) for rank in (0, 1))
    for outcome in (first, second):
        if "error" in outcome:
            pytest.fail(outcome["error"], pytrace=False)
    assert first == second
    assert first["graphs"]["plain"] > 0
