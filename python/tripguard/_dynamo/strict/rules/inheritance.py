"""What `super()` finds: a class between the caller's and the provider may gain the name."""

from typing import Any

from tripguard._objects.lookups import mro

from ..framework import Patches, manifest
from .classes import Use, rely_on


def install(patches: Patches) -> None:
    patches.after(manifest.SUPER_LOOKUP, _resolved)


def _resolved(result: tuple[Any, Any], variable: Any, tx: Any, name: str) -> None:
    receiver = variable.objvar
    cls = receiver.python_type()
    if issubclass(cls, type):
        cls = getattr(receiver, "value", cls)
    existing = receiver.source is not None or getattr(receiver, "cls_source", None) is not None
    rely_on(cls, existing=existing)
    start = variable.typevar.as_python_constant()
    order = mro(cls) if start in mro(cls) else mro(type(cls))
    use = Use.FOLDED if result[1] is None else Use.TRACED
    for base in order[order.index(start) + 1 :] if start in order else ():
        rely_on(base, name, existing=existing, use=use)
        if name in vars(base):
            break
