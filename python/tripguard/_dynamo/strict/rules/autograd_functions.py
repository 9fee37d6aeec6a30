"""The methods of a `torch.autograd.Function`, some of which Dynamo reads with no source."""

from typing import Any

from ..framework import Patches, assumed, manifest
from .classes import rely_on

_APPLIED = ("forward", "setup_context", "backward", "vjp", "jvp")


def install(patches: Patches) -> None:
    patches.before(manifest.AUTOGRAD_FUNCTION_METHOD, _method_called)


def _method_called(variable: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> None:
    existing = variable.source is not None
    rely_on(variable.fn_cls, name, *(_APPLIED if name == "apply" else ()), existing=existing)
    if existing:
        # A stored `Function.apply` is guarded by its code, which all autograd functions share.
        assumed().callables.add(variable.source)
