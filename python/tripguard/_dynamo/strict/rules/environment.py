"""Environment variables. Stock drops guards that pass through the standard library, as `os.getenv` does."""

import os
from collections.abc import Iterator
from typing import Any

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
    for key, stack in trace.assumed.environment.items():
        yield strict_guard(Label("ENVIRONMENT", os.fsdecode(key)), None, stack, _require_variable, key)


def _require_variable(root: GuardCursor, key: str | bytes) -> None:
    environ = root.held(os, "os").attribute("environ")
    environ.require_same()
    data = environ.attribute("_data")
    if key not in data.value:
        data.require_absent(key)
        return
    # The value stays out of the logs: it may be a secret.
    variable = data.item(key)
    variable.add("equals_match", f"{variable.text} is unchanged", variable.value)
