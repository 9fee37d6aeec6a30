"""The manifest's rows for the CUDA graphs that a program captures itself.

They stand apart so that a plain `enable()` neither checks them nor imports what they name.
"""

import importlib.util

from tripguard._dynamo.hooks.rows import Hook, Name

_GRAPH = "torch.cuda.graphs:CUDAGraph"

GRAPH_MADE = Hook(_GRAPH, "__new__(cls, ...)", "startup")
CAPTURE_BEGUN = Hook(_GRAPH, "capture_begin(self, ...)", "captured_graphs")
CAPTURE_ENDED = Hook(_GRAPH, "capture_end(self)", "captured_graphs")
# The first half of `capture_end`, which a program may call by itself. Older releases lack it.
CAPTURE_HALF_ENDED = Hook(_GRAPH, "capture_end_pre(self)", "captured_graphs")
GRAPH_REPLAYED = Hook(_GRAPH, "replay(self)", "captured_graphs")
GRAPH_RESET = Hook(_GRAPH, "reset(self)", "captured_graphs")
CALLABLES_GRAPHED = Hook(
    "torch.cuda.graphs", Name("make_graphed_callables"), "captured_graphs", patched=False
)
CUSTOM_OPERATOR = Hook("torch._library.custom_ops", Name("CustomOpDef"), "captured_graphs", patched=False)
POOL_LISTED = Hook("torch.cuda.memory", "memory_snapshot(mempool_id, ...)", "captured_graphs", patched=False)

# Kernels that do not go through the dispatcher. These are patched only during a capture.
TRITON_LAUNCHED = Hook(
    "triton.backends.nvidia.driver:CudaLauncher",
    "__call__(self, gridX, gridY, gridZ, stream, function, ...)",
    "captured_graphs",
)
INDUCTOR_KERNEL_RUN = Hook(
    "torch._inductor.runtime.triton_heuristics:CachingAutotuner", "run(self, ...)", "captured_graphs"
)
INDUCTOR_GRAPH_RUN = Hook(
    "torch._inductor.output_code:CompiledFxGraph", "__call__(self, inputs)", "captured_graphs"
)


def rows() -> list[Hook]:
    """Those that must match in this process."""
    listed = [CAPTURE_BEGUN, CAPTURE_ENDED, GRAPH_REPLAYED, GRAPH_RESET, CALLABLES_GRAPHED, POOL_LISTED]
    listed += [CAPTURE_HALF_ENDED] * hasattr(CAPTURE_HALF_ENDED.owner(), "capture_end_pre")
    listed += [TRITON_LAUNCHED] * (importlib.util.find_spec("triton") is not None)
    return [*listed, CUSTOM_OPERATOR, INDUCTOR_KERNEL_RUN, INDUCTOR_GRAPH_RUN]
