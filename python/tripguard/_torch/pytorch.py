"""Reaches PyTorch if the program has imported it, and never imports it."""

import sys
import types
from typing import Any


def adapter() -> types.ModuleType | None:
    """`tripguard._torch.adapter`, or None while there is no PyTorch."""
    if not hasattr(sys.modules.get("torch"), "_subclasses"):  # set once `import torch` is done
        return None
    from tripguard._torch import adapter

    return adapter


def is_tensor(value: object) -> bool:
    return _is_instance(value, "torch", "Tensor")


def is_module(value: object) -> bool:
    return _is_instance(value, "torch.nn", "Module")


def is_array(value: object) -> bool:
    return _is_instance(value, "numpy", "ndarray")


def _is_instance(value: object, module: str, name: str) -> bool:
    # isinstance() would trust a proxy's `__class__`.
    kind = getattr(sys.modules.get(module), name, None)
    return isinstance(kind, type) and issubclass(type(value), kind)


def required() -> Any:
    found = adapter()
    if found is None:
        raise LookupError("PyTorch has not been imported")
    return found
