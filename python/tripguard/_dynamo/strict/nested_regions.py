"""`nested_compile_region`: stock lends one layer's trace to the next, and then guards only the first layer.

So each call is traced. Dynamo still merges the graphs that come out equal, and the backend compiles one.
"""

import functools
import importlib.util
from typing import Any

from ..patches import Patches
from .assembly import traces_strictly

_MODULE = "torch._dynamo.variables.invoke_subgraph"


def install(patches: Patches) -> None:
    if importlib.util.find_spec(_MODULE):  # PyTorch 2.10 lends no traces
        patches.wrap(importlib.import_module(_MODULE), "is_reuse_eligible", _only_on_request)


def _only_on_request(original: Any) -> Any:
    @functools.wraps(original)
    def is_reuse_eligible(tx: Any, *args: Any, **kwargs: Any) -> Any:
        # With a `reuse_hash_fn`, the user vouches for which calls are alike.
        allowed = kwargs.get("has_reuse_hash_fn") or not traces_strictly(tx)
        return allowed and original(tx, *args, **kwargs)

    return is_reuse_eligible
