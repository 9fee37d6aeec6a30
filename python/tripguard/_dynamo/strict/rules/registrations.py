"""Kernels that are registered for an operator after it has been compiled in.

The dispatcher holds them, where no guard can look. So each registration is counted. A backend breaks
PyTorch's own operators into others that Dynamo's graph does not show, so all of those share one guard.
"""

import traceback
import uuid
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from tripguard._dynamo import names
from tripguard._dynamo.operators import registrations
from tripguard._objects import owners

from ..framework import (
    GuardCursor,
    Label,
    Patches,
    Trace,
    assume,
    assumed,
    backend_key,
    manifest,
    strict_guard,
)

# The dispatch keys whose kernels are called while the compiled code runs, and so are not compiled in.
_LIVE_KEYS = ("CPU", "CUDA", "XPU", "MPS", "XLA", "HPU", "PrivateUse1")
_REGISTRARS = (torch.library.__file__, torch._library.__path__[0])

_overrides: dict[int, list[str]] = {}
"""For each `torch.library.Library`: the user's kernels for PyTorch's operators that may be compiled in."""
_table = {"__name__": "overrides", "aten": ""}


def rely_on(name: str) -> None:
    registrations.setdefault(name, 0)
    assumed().operator_rules.add(name)


def install(patches: Patches) -> None:
    for name in registrations.keys() - {"__name__"}:  # nothing was counted while Tripguard was off
        registrations[name] += 1
    patches.after(manifest.KERNEL_REGISTERED, _registered)
    patches.before(manifest.LIBRARY_DESTROYED, _destroyed)
    patches.before(manifest.BACKEND_CALLED, _compiling)
    patches.after(manifest.BACKEND_CALLED, _compiled)
    names.tables[_table["__name__"]] = _table


def _name(library: Any, operator: Any) -> str:
    """An operator's full name, with its namespace and its overload."""
    name = operator if isinstance(operator, str) else operator.name()
    return name if "::" in name else f"{library.ns}::{name}"


def _count(name: str) -> None:
    if (name := name.partition(".")[0]) in registrations:
        registrations[name] += 1


def _registered(_result: None, library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **_: Any) -> None:
    name, key = _name(library, op_name), dispatch_key or library.dispatch_key
    if key not in _LIVE_KEYS:
        _count(name)
    if not name.startswith("aten::") or not _is_called_by_user():
        return
    # A kernel for a device takes the place of a composite one, which the backend has traced through.
    if key not in _LIVE_KEYS or torch._C._dispatch_has_kernel_for_dispatch_key(
        name, "CompositeImplicitAutograd"
    ):
        weakref.finalize(library, _set_overrides, id(library), []).atexit = False
        # Nothing tells two kernels apart in a cache's key, so each that is compiled in gets a random word.
        word = f"{name} for {key}" if key in _LIVE_KEYS else f"{name} for {key} #{uuid.uuid4().hex}"
        _set_overrides(id(library), [*_overrides.get(id(library), ()), word])


def _is_called_by_user() -> bool:
    """Whether the user's code registers this kernel. PyTorch registers some on first use, as `vmap` does."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
    callers = (it for it in files if not it.startswith(_REGISTRARS))
    owner = next((it for it in map(owners.of_file, callers) if it is not owners.Owner.TRIPGUARD), None)
    return owner in owners.USERS


def _set_overrides(library: int, words: list[str]) -> None:
    for word in (*_overrides.get(library, ()), *words):
        # While it traces, PyTorch remembers which kernel it has chosen for each operator.
        name, _, overload = word.split()[0].removeprefix("aten::").partition(".")
        getattr(getattr(torch.ops.aten, name), overload or "default")._dispatch_cache.clear()
    _overrides[library] = words
    _table["aten"] = ", ".join(sorted(word for it in list(_overrides.values()) for word in it))


def _destroyed(library: Any) -> None:
    if id(library) in _overrides:
        _set_overrides(id(library), [])
    for kernel in library._op_impls:
        _count(_name(library, kernel.split("/")[1]))


def _compiling(*args: Any, **kwargs: Any) -> None:
    if _table["aten"]:
        backend_key.add(_table["aten"])


def _compiled(*args: Any, **kwargs: Any) -> None:
    if not assumed().scratch.runs_live:
        assume(Label("OPERATOR_RULES", "aten"), None, _require_overrides)
        if "#" in _table["aten"]:
            assumed().of_this_process.add("the program has its own kernel for one of PyTorch's operators")


def make_guards(trace: Trace) -> Iterator[Any]:
    for name, stack in trace.assumed.operator_rules.items():
        label, text = Label("OPERATOR_RULES", name), f"registrations[{name!r}]"
        yield strict_guard(label, None, stack, GuardCursor.require_item, registrations, name, text)


def _require_overrides(root: GuardCursor) -> None:
    root.require_item(_table, "aten", "overrides['aten']")
