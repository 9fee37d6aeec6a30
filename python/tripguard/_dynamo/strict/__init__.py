"""The guards that PyTorch leaves out, or turns off for speed.

Each cause of stale code has a module in `rules`, with one or both of two functions. `install(patches)` has
Dynamo's tracing ask for guards through `assume`, or take notes that `make_guards(trace)` turns into guards.
See docs/internals/extending.md. Importing this package does not import PyTorch.
"""

import importlib
from typing import Any

from tripguard._dynamo.hooks.attachment import Attachment
from tripguard._dynamo.hooks.features import RULES
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.strict.waivers import Waiver, relax

__all__ = ["Waiver", "install", "is_strict", "relax"]


def install(attachment: Attachment) -> None:
    """Make Dynamo guard strictly, with each rule whose hooks this PyTorch has."""
    makers: dict[str, Any] = {}

    def assemble(patches: Patches) -> None:
        importlib.import_module(".framework.assembly", __name__).install(patches, makers)

    def add_rule(patches: Patches) -> None:
        rule = importlib.import_module(f".rules.{patches.feature}", __name__)
        if hasattr(rule, "install"):
            rule.install(patches)
        if hasattr(rule, "make_guards"):
            makers[patches.feature] = rule.make_guards

    attachment.attach("assembly", assemble)
    for name in RULES:
        attachment.attach(name, add_rule)


def is_strict(guard: Any) -> bool:
    """Whether only strictness adds this `torch._guards.Guard`."""
    create = guard.create_fn
    is_marked = hasattr(create, "strict_label") or hasattr(create, "is_strict")
    return is_marked or getattr(create, "__name__", "") == "EMPTY_NN_MODULE_HOOKS_DICT"
