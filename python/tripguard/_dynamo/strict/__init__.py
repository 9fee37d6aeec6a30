"""The guards that PyTorch leaves out, or turns off for speed.

Each cause of stale code has a module with an `install` function. That function takes notes while
Dynamo traces (see `notes`), and returns what turns the notes into guards once tracing is over
(see `assembly`). Importing this package does not import PyTorch.
"""

import importlib
from typing import Any

from ..patches import Patches
from .waivers import Waiver, relax

__all__ = ["Waiver", "install", "is_strict", "relax"]

_PROTECTIONS = {
    "settings": "PyTorch's guard shortcuts",
    "hooks": "module hooks",
    "classes": "changes to classes",
    "lookups": "class attributes",
    "operators": "special methods",
    "inheritance": "super()",
    "autograd_functions": "autograd functions",
    "tensor_methods": "tensor methods",
    "functions": "functions and classes held in variables",
    "absent_attributes": "new attributes",
    "absent_keys": "new dict keys",
    "shadowed_builtins": "globals that hide builtins",
    "instance_checks": "isinstance and issubclass",
    "values": "values that compare equal",
    "texts": "objects that are turned into text",
    "ordering": "the order of an OrderedDict",
    "whole_dicts": "dicts that are unpacked, copied or printed",
    "environment": "environment variables",
    "torch_state": "process groups and autocast dtypes",
    "identity": "objects that become one, or two",
    "tensor_metadata": "tensors matched by identity",
    "tensor_properties": "what code reads of a tensor's history and storage",
    "former_views": "recompiling for converted views",
    "storage": "inputs that share storage",
    "randomness": "random generators",
    "nested_regions": "layers that share a nested region",
    "limit": "the warning at the recompile limit",
}


def install(patches: Patches) -> list[str]:
    """Make Dynamo guard strictly. Return the protections that this PyTorch has no place for."""
    missing: list[str] = []
    makers: list[Any] = []

    def attempt(module: str, protection: str, *arguments: object) -> None:
        own = Patches()
        try:
            maker = importlib.import_module(f".{module}", __name__).install(own, *arguments)
        except (AttributeError, ImportError, KeyError) as error:
            own.undo()
            missing.append(f"{protection} ({type(error).__name__}: {error})")
        else:
            patches.on_undo(own.undo)
            if maker is not None:
                makers.append(maker)

    for module, protection in _PROTECTIONS.items():
        attempt(module, protection)
    attempt("assembly", "every strict guard", makers)
    return missing


def is_strict(guard: Any) -> bool:
    """Whether only strictness adds this `torch._guards.Guard`."""
    create = guard.create_fn
    return hasattr(create, "strict_label") or getattr(create, "__name__", "") == "EMPTY_NN_MODULE_HOOKS_DICT"
