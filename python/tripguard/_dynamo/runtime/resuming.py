"""Gives the functions that resume after a graph break the direct lookup (`src/dynamo/functions.h`)."""

import types
from typing import Any

from tripguard import _core
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches


def _installed(
    _result: None, output: Any, name: str, code: types.CodeType, f_globals: dict[str, Any]
) -> None:
    if code.co_freevars:
        output.global_scope[name] = _core.resume_factory(code, f_globals, name)
    else:
        _core.use_direct_lookup(output.global_scope[name])


def install(patches: Patches) -> None:
    patches.after(manifest.RESUME_INSTALLED, _installed)
