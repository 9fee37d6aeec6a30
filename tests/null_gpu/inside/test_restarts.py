"""The cache on disk, with Triton kernels."""

import importlib
import os
import sys

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from saving.conftest import job  # noqa: F401

from ..scenes import empty
from ..stand_in import take_log

KERNELS = """
import os, torch, triton, triton.language as tl

GAIN = tl.constexpr(int(os.environ["GAIN"]))

@triton.jit
def helper(x):
    return x * GAIN + 1

@triton.jit
def plain(source, target, count, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(target + offsets, helper(tl.load(source + offsets, offsets < count)) - 5, offsets < count)

tuned = triton.autotune([triton.Config({"block": it}) for it in (16, 32)], key=["count"])(plain)

def launch(x, wrap=lambda it: it):
    result, grid = torch.empty_like(x), lambda meta: (triton.cdiv(x.numel(), meta["block"]),)
    wrap(LAUNCH
    return result
"""
LAUNCHES = {
    "plain": "plain)[grid](x, result, x.numel(), 16)",
    "with options": "plain)[grid](x, result, x.numel(), 16, num_warps=2)",
    "tuned": "tuned)[grid](x, result, x.numel())",
}
AS_AN_OPERATOR = """
@torch.library.triton_op("restarted::launched", mutates_args=())
def launched(x: torch.Tensor) -> torch.Tensor:
    return launch(x, torch.library.wrap_triton)
"""


@pytest.fixture
def start(job, tmp_path, monkeypatch):  # noqa: F811
    """Starts a program from a file, where Triton reads its source. Gives the code that Inductor ran."""
    from torch._inductor.graph import GraphLowering

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def start(source, gain=2):
        generated = []
        monkeypatch.setattr(GraphLowering, "save_output_code", generated.append)
        monkeypatch.setitem(os.environ, "GAIN", str(gain))
        (tmp_path / "kernels.py").write_text(source)
        sys.modules.pop("kernels", None), importlib.invalidate_caches(), counters.clear()
        # Each process numbers its kernels from 0, and those numbers are in AOTAutograd's key.
        torch._higher_order_ops.triton_kernel_wrap.kernel_side_table.reset_table()
        program = job.start(
            "import kernels\ntarget = lambda x: getattr(kernels, 'launched', kernels.launch)(x)"
        )
        torch.compile(program.target, fullgraph=True)(empty(64))
        assert job.unsaveable_entries == 0, job.said
        return "".join(generated)

    yield start
    sys.modules.pop("kernels", None)


@pytest.mark.parametrize("name", [*LAUNCHES, "as an operator"])
def test_a_kernel_starts_warm_and_keeps_pytorchs_caches(job, start, name):  # noqa: F811
    source = KERNELS.replace("LAUNCH", LAUNCHES.get(name, LAUNCHES["plain"]))
    source += AS_AN_OPERATOR * (name not in LAUNCHES)
    start(source)
    assert job.traced
    assert "constexpr(2)" in start(source) and not job.traced, job.said
    assert counters["inductor"]["fxgraph_cache_hit"] == 1
    assert "constexpr(3)" in start(source, gain=3) and job.traced


@pytest.mark.parametrize(("old", "new"), [("+ 1", "+ 71"), ("- 5", "- 71")], ids=["helper", "kernel"])
def test_an_edit_misses(job, start, old, new):  # noqa: F811
    source = KERNELS.replace("LAUNCH", LAUNCHES["plain"])
    start(source)
    assert new in start(source.replace(old, new)) and job.traced


def test_tuning_results_outlast_inductors_folder(job, tmp_path):  # noqa: F811
    def launches():
        with fresh_cache(dir=tmp_path):
            target = job.start("target = lambda x: (x.t() + x.sum(0)[:, None]).sin()").target
            take_log()
            torch.compile(target)(empty(4096, 3000, requires_grad=True)).sum().backward()
            return sum("triton_" in it for it in take_log())

    cold, warm = launches(), launches()
    assert not job.traced and 0 < warm < 10 < cold
