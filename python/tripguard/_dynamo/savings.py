"""Remembers what Dynamo works out afresh for each guard, since strictness adds thousands of them."""

import functools
from types import CodeType
from typing import Any

from torch import _guards
from torch.utils import _traceback

from tripguard._dynamo.patches import Patches


@functools.lru_cache(maxsize=4096)
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<string>", "eval")


def _evaluate(expression: str, global_names: dict[str, Any], local_names: dict[str, Any]) -> Any:
    """A source takes one step from its base by evaluating text such as `tmp.weight`."""
    return eval(_compiled(expression), global_names, local_names)


def install(patches: Patches) -> None:
    patches.set(_guards, "eval", _evaluate)
    patches.wrap(_traceback, "shorten_filename", functools.lru_cache(maxsize=1024))
