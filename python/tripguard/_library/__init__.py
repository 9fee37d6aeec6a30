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
_HOMES = {name: f"{__name__}.{home}" for home, names in _NAMES.items() for name in names}
_HOMES |= dict.fromkeys(("StaleGraphError", "graph_changes"), "tripguard._graphs.public")


def load(name: str) -> object:
    """The `__getattr__` of `tripguard`: imports a public name on first use."""
    if name not in _HOMES:
        raise AttributeError(f"module 'tripguard' has no attribute {name!r}")
    found = getattr(importlib.import_module(_HOMES[name]), name)
    vars(sys.modules["tripguard"])[name] = found
    return found
