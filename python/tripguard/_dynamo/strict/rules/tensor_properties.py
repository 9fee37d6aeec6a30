"""What Dynamo folds into constants about a tensor's place in autograd and in memory, and does not guard."""

from typing import Any

import torch

from ..framework import GuardCursor, Label, Patches, assume, manifest

_FOLDED = frozenset({"is_leaf", "grad_fn", "_base"})
_STORAGE_SIZE = "untyped_storage().size()"


def install(patches: Patches) -> None:
    patches.after(manifest.TENSOR_GETATTR, _attribute_read)
    patches.after(manifest.STORAGE_METHOD, _storage_asked)


def _attribute_read(result: Any, variable: Any, tx: Any, name: str) -> None:
    if name in _FOLDED and variable.source is not None:
        _assume(variable.source, name)


def _storage_asked(result: Any, variable: Any, tx: Any, name: str, *args: Any, **kwargs: Any) -> None:
    source = variable.from_tensor.source
    if name == "size" and source is not None and result.is_python_constant():
        _assume(source, _STORAGE_SIZE)


def _assume(source: Any, name: str) -> None:
    assume(
        Label("TENSOR_METADATA", f"{source.name}.{name}"), source, _require_property, name, of=torch.Tensor
    )


def _require_property(cursor: GuardCursor, name: str) -> None:
    if name == _STORAGE_SIZE:
        size = cursor.value.untyped_storage().size()
        cursor.require(lambda it: it.untyped_storage().size() == size, f"{cursor.text}.{name} == {size}")
        return
    part = cursor.attribute(name)
    if name == "is_leaf":
        part.add("equals_match", f"{part.text} == {part.value}", part.value)
    elif part.value is None:
        part.add("none_match", f"{part.text} is None")
    else:
        part.add("not_none", f"{part.text} is not None")
