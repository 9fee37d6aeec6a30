"""Guards without Dynamo: sources, guards, shapes, caches and pins, on the engine that `enable()` runs."""

import importlib
import sys

_NAMES = {
    "cache": ["Cache"],
    "changes": ["Difference"],
    "guards": ["Guards"],
    "pins": ["Pin", "pin"],
    "shapes": ["ShapeEnv", "Symbolic"],
    "sources": ["Origin", "Source"],
    "specializing": ["Specialized", "specialize"],
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}


def load(name: str) -> object:
    """The `__getattr__` of `tripguard`: imports a public name of the library on first use."""
    if name not in _HOMES:
        raise AttributeError(f"module 'tripguard' has no attribute {name!r}")
    found = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    vars(sys.modules["tripguard"])[name] = found
    return found
