"""Warns when PyTorch, or a guard filter, leaves compiled code without some of its guards."""

import functools
import inspect
import types
from typing import Any

from torch._dynamo import config

from tripguard._collectors import functions
from tripguard._collectors.observers import notify
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._warnings import warn_once

_SAVED = "PyTorch saves its code (caching_precompile, a package or aot_compile), so it has no strict guards"
_LOADED = "PyTorch loaded its code from a precompile cache or package, so it has no strict guards"
_UNSAFE = "the stance skip_guard_eval_unsafe has PyTorch skip most guards"


def _tell(name: str | None, reason: str) -> None:
    """`name` is None for every compiled function."""
    notify(lambda observer: observer.lost_guards(name, reason))
    subject = f"{name}, and perhaps other functions," if name else "Compiled functions"
    warn_once(f"{subject} may run stale code: {reason}.", cause=reason.partition(" (")[0])


def _building(manager: Any, guards: list[Any], *_more: Any, **_named: Any) -> None:
    """With a filter, Dynamo builds all the guards, and then those that the filter keeps."""
    vars(manager).setdefault("_tripguard_builds", []).append(list(guards))


def _built(is_strict: bool, _result: None, manager: Any, *arguments: Any, **keywords: Any) -> None:
    builds = vars(manager).pop("_tripguard_builds", [])
    given = inspect.signature(type(manager).__init__).bind(manager, *arguments, **keywords).arguments
    f_code, output, has_filter = given["f_code"], given["output_graph"], given.get("guard_filter_fn")
    if output.export:
        return
    dropped = set()
    if (has_filter or config.caching_precompile) and len(builds) > 1:
        kept = set(map(id, builds[1]))
        dropped = {it.create_fn_name() for it in builds[0] if id(it) not in kept}
    if is_strict and given.get("save_guards"):
        reason = _SAVED
    elif dropped:
        filters = "a guard filter" if has_filter else "caching_precompile"
        reason = f"{filters} has dropped some of its guards ({', '.join(sorted(dropped)[:8])})"
    else:
        return
    _tell(functions.of_frame(f_code, output.local_scope, output.global_scope).name, reason)


def _loaded(code: types.CodeType, *_more: Any) -> None:
    _tell(functions.of_frame(code, {}, {}).name, _LOADED)


def _stance_set(stance: Any) -> None:
    if stance.skip_guard_eval_unsafe:
        _tell(None, _UNSAFE)


def install(patches: Patches, is_strict: bool) -> None:
    patches.before(manifest.GUARDS_SORTED, _building)
    patches.after(manifest.GUARDS_BUILT, functools.partial(_built, is_strict))
    patches.before(manifest.STANCE_SET, _stance_set)
    if is_strict:
        patches.before(manifest.PRECOMPILED_LOADED, _loaded)
