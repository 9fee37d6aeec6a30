"""Environment variables. Stock drops guards that pass through the standard library, as `os.getenv` does."""

import os
from collections.abc import Iterator
from typing import Any

from torch._dynamo.source import DictGetItemSource

from tripguard._dynamo.untraced.facts import ENVIRONMENT

from ..framework import GuardCursor, Label, Patches, Trace, assumed, manifest, strict_guard

_Environ: Any = type(os.environ)


def install(patches: Patches) -> None:
    patches.before(manifest.FUNCTION_INLINED, _inlined)


def _inlined(variable: Any, tx: Any, args: Any, kwargs: Any) -> None:
    if variable.fn is _Environ.__getitem__ and len(args) == 2 and args[1].is_python_constant():
        environ, name = getattr(args[0], "value", None), args[1].as_python_constant()
        if environ is os.environ and isinstance(name, str):
            assumed().environment.add(os.environ.encodekey(name))
        elif environ is getattr(os, "environb", os) and isinstance(name, bytes):
            assumed().environment.add(name)


def make_guards(trace: Trace) -> Iterator[Any]:
    read = trace.assumed.environment
    for key, stack in read.items():
        yield strict_guard(_label(key), None, stack, _require_variable, key)
    # `surroundings.py` has Dynamo keep its guards inside `os.getenv`. One on a variable would show the value
    # in logs and could not be waived, so ours takes its place.
    for guard in list(trace.guards) if read else ():
        if any(name in guard.name for name in trace.assumed.unskipped):
            source, key = _item_of(guard)
            if type(key) is bytes and key in read and trace.value(source) is ENVIRONMENT:
                yield strict_guard(_label(key), source, read[key], _require_item, key)
                trace.guards.remove(guard)


def _label(key: str | bytes) -> Label:
    return Label("ENVIRONMENT", os.fsdecode(key))


def _item_of(guard: Any) -> tuple[Any, object]:
    """The source of a dict, and the key whose value or presence one of Dynamo's guards tests."""
    source = guard.originating_source
    if isinstance(source, DictGetItemSource):
        return source.base, source.index
    is_on_key = guard.create_fn_name() in ("DICT_CONTAINS", "DICT_NOT_CONTAINS")
    return source, guard.create_fn.keywords["key"] if is_on_key else None


def _require_variable(root: GuardCursor, key: str | bytes) -> None:
    environ = root.held(os, "os").attribute("environ")
    environ.require_same()
    _require_item(environ.attribute("_data"), key)


def _require_item(data: GuardCursor, key: str | bytes) -> None:
    if key not in data.value:
        data.require_absent(key)
        return
    # The value stays out of the logs: it may be a secret.
    variable = data.item(key)
    variable.add("equals_match", f"{variable.text} is unchanged", variable.value)
