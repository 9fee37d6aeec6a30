"""Before PyTorch 2.15, equal attributes of unrelated classes get one source, so only the first is guarded."""

from typing import Any

from torch._dynamo.variables.user_defined import UserDefinedClassVariable

from tripguard._objects.lookups import members, mro

from ..framework import Patches, assumed, manifest


def install(patches: Patches) -> None:
    patches.instead(manifest.OBJECT_MRO_SOURCE, _source_by_owner)
    patches.instead(manifest.CLASS_MRO_SOURCE, _source_by_owner)


def _source_by_owner(original: Any, variable: Any, tx: Any, name: str) -> Any:
    shared = tx.output.mro_source_cache
    cls = variable.value if isinstance(variable, UserDefinedClassVariable) else type(variable.value)
    owner = next((base for base in mro(cls) if name in members(base)), None)
    tx.output.mro_source_cache = assumed().scratch.first_sources.setdefault(id(owner), {})
    try:
        return original(variable, tx, name)
    finally:
        tx.output.mro_source_cache = shared
