"""A `triton_op` is untraced code, and must still find its graph in AOTAutograd's cache."""

import types

import torch
import triton
import triton.language as tl
from torch._dynamo.utils import counters
from torch._inductor.utils import fresh_cache

from ..scenes import empty

SETTINGS = types.SimpleNamespace(block=16, note=0)


@triton.jit
def doubling_kernel(source, target, count, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(target + offsets, tl.load(source + offsets, offsets < count) * 2, offsets < count)


@torch.library.triton_op("tripguard_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    result, grid = torch.empty_like(x), (triton.cdiv(x.numel(), SETTINGS.block),)
    torch.library.wrap_triton(doubling_kernel)[grid](x, result, x.numel(), SETTINGS.block)
    return result


def hits_and_misses(compiled):
    counters.clear()
    compiled(empty(64))
    return counters["aot_autograd"]["autograd_cache_hit"], counters["aot_autograd"]["autograd_cache_miss"]


def test_it_hits_until_a_setting_that_it_reads_changes(monkeypatch):
    compiled = torch.compile(lambda x: doubled(x))
    with fresh_cache():
        assert hits_and_misses(compiled) == (0, 1)
        torch._dynamo.reset()
        monkeypatch.setattr(SETTINGS, "note", 1)
        assert hits_and_misses(compiled) == (1, 0)
        monkeypatch.setattr(SETTINGS, "block", 32)
        assert hits_and_misses(compiled) == (0, 1)
