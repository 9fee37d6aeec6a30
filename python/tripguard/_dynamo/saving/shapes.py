"""Dynamo compiles for fixed sizes until it has seen a size change. Loading follows the same path."""

import copy
import pickle
import types
from collections.abc import Container
from typing import Any

from torch._dynamo import config, pgo

from tripguard._dynamo.saving.texts import Text, Texts, joined

Sizes = dict[str, Any]
"""By the name of a source: its sizes or its number, with a mark for each that has been seen to change."""


def _seen(code: types.CodeType) -> Any:
    return pgo.get_code_state()[pgo.CodeId.make(code)].automatic_dynamic


def saved(code: types.CodeType, guarded: Container[str], texts: Texts) -> bytes:
    rows = ((texts.pieces(name), it) for name, it in _seen(code).items() if name in guarded)
    return pickle.dumps([it for it in rows if it[0]])


def loaded(part: bytes, texts: list[Text]) -> Sizes:
    return {joined(name, texts): it for name, it in pickle.loads(part)}


def is_too_static(code: types.CodeType, sizes: Sizes) -> bool:
    """Whether a trace would now leave a size open that the entry has fixed.

    Loading one such entry after another would use up the recompile limit, where stock compiles twice.
    """

    def merged(name: str) -> Any:
        both = copy.copy(sizes[name])
        both |= known[name]
        return both

    known = _seen(code)
    return config.automatic_dynamic_shapes and any(merged(it) != sizes[it] for it in sizes if it in known)


def recall(code: types.CodeType, sizes: Sizes) -> None:
    """Tell Dynamo of the sizes that a loaded entry was compiled for, as if it had traced them itself."""
    known = _seen(code)
    for name, it in sizes.items():
        known[name] |= it
