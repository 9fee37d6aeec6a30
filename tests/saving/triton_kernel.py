"""A Triton kernel of the user's, which has to be tuned."""

import torch
import triton
import triton.language as tl


@triton.autotune([triton.Config({"BLOCK": 64}, num_warps=it) for it in (1, 2)], key=[])
@triton.jit
def double(source, target, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + places, tl.load(source + places) * 2)


def doubled(x):
    double[(x.numel() // 64,)](x, result := torch.empty_like(x))
    return result
