"""Real functions that stand in front of native callables.

PyTorch, `inspect`, `pickle` and method binding all want a function. Dynamo must never compile these.
"""

from collections.abc import Callable
from typing import Any


def for_compiled_function(native: Callable[..., Any]) -> Callable[..., Any]:
    def compile_wrapper(*args: Any, **kwargs: Any) -> Any:
        return native(*args, **kwargs)

    return compile_wrapper


def for_wrapper_module(native: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return native(self, *args, **kwargs)

    return __call__
