"""`typing.cast` of a dict of constants. Stock folds it to a copy, whose later use no guard would see."""

import typing
from collections.abc import Iterator
from typing import Any

from ..framework import PASS, Patches, Trace, assumed, manifest, traces_strictly

_ON_KEYS = ("DICT_CONTAINS", "DICT_NOT_CONTAINS", "DICT_KEYS_MATCH")


def install(patches: Patches) -> None:
    patches.instead(manifest.POLYFILL_CALL, _cast)


def _cast(original: Any, polyfill: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if polyfill.fn is not typing.cast or len(args) != 2 or not traces_strictly(tx):
        return PASS
    if args[1].source is not None and args[1].is_python_constant():
        assumed().cast_dicts.add(args[1].source.name)
    return args[1]


def make_guards(trace: Trace) -> Iterator[Any]:
    """Mark Dynamo's guards on the keys of a cast dict as strict, since stock would not have made them."""
    if cast := trace.assumed.cast_dicts:
        trace.mark_strict(lambda it: it.name in cast and it.create_fn_name() in _ON_KEYS)
    yield from ()
