"""`nested_compile_region`: stock lends one layer's trace to the next, and then guards only the first layer.

So each call is traced. Dynamo still merges the graphs that come out equal, and the backend compiles one.
"""

from typing import Any

from ..framework import PASS, Patches, manifest, traces_strictly


def install(patches: Patches) -> None:
    patches.instead(manifest.REGION_REUSE, _only_on_request)


def _only_on_request(original: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    # With a `reuse_hash_fn`, the user vouches for which calls are alike.
    return PASS if kwargs.get("has_reuse_hash_fn") or not traces_strictly(tx) else False
