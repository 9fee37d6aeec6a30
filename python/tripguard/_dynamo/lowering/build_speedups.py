"""Makes each guard cheaper for Dynamo to build, since strictness adds thousands of them."""

import functools
import gc
from types import CodeType
from typing import Any

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches


@functools.lru_cache(maxsize=4096)
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<string>", "eval")


def _evaluate(expression: str, global_names: dict[str, Any], local_names: dict[str, Any]) -> Any:
    """`eval` with a cache of compiled text. Dynamo evaluates text such as `tmp.weight` for each source."""
    return eval(_compiled(expression), global_names, local_names)


def _without_collections(original: Any, *arguments: Any, **keywords: Any) -> None:
    """Build guards with the garbage collector off: their many temporary objects set off full collections."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        original(*arguments, **keywords)
    finally:
        if collecting:
            gc.enable()


def install(patches: Patches) -> None:
    patches.around(manifest.GUARDS_BUILT, _without_collections)
    patches.set(manifest.SOURCE_EVALUATED, _evaluate)
    patches.wrap(manifest.FILE_SHORTENED, functools.lru_cache(maxsize=1024))
    # Each new guard manager reads three settings, and a module's own lookup words an error before each.
    patches.set(manifest.SETTING_READ, object.__getattribute__)
