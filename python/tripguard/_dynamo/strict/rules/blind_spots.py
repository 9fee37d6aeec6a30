"""What a trace relies on, and no guard can mend, since Dynamo or the backend gets it wrong even afresh.

This rule adds no guard. It has `tripguard audit` name the function as unaudited.
"""

from typing import Any

from ..framework import Patches, assumed, manifest

_FROM_A_FAKE = ("_version", "retains_grad", "output_nr", "_backward_hooks", "_post_accumulate_grad_hooks")


def install(patches: Patches) -> None:
    patches.before(manifest.TENSOR_GETATTR, _attribute_read)


def _attribute_read(variable: Any, tx: Any, name: str) -> None:
    if name in _FROM_A_FAKE and variable.source is not None:
        assumed().unseen.add(f"it reads a tensor's {name}, which Dynamo takes from a stand-in")
