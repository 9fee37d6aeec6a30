"""Kernels that are registered for a custom operator after it has been compiled in.

The dispatcher holds them, where no guard can look. So each registration is counted.
"""

from collections.abc import Iterator
from typing import Any

from ..framework import GuardCursor, Label, Patches, Trace, manifest, notes, strict_guard

_BUILTIN = ("aten::", "prim::", "prims::")
# These kernels are called while the compiled code runs.
_LIVE_KEYS = ("CPU", "CUDA", "XPU", "MPS", "XLA", "HPU", "PrivateUse1")

counts: dict[str, Any] = {"__name__": "registrations"}
"""By operator, from when a trace first relies on it. Reports call the table by its `__name__`."""


def name_of(operator: Any) -> str:
    """As in `namespace::name`, without the overload."""
    names = (vars(operator).get(it) for it in ("_qualified_op_name", "_qualname", "_name"))
    return str(next(filter(None, names))).partition(".")[0]


def is_builtin(operator: Any) -> bool:
    return name_of(operator).startswith(_BUILTIN)


def rely_on(name: str) -> None:
    counts.setdefault(name, 0)
    notes.note("registrations", name)


def install(patches: Patches) -> None:
    for name in counts.keys() - {"__name__"}:  # nothing was counted while Tripguard was off
        counts[name] += 1
    patches.after(manifest.KERNEL_REGISTERED, _registered)
    patches.before(manifest.LIBRARY_DESTROYED, _destroyed)


def _count(library: Any, operator: Any) -> None:
    name = operator if isinstance(operator, str) else name_of(operator)
    name = name.partition(".")[0] if "::" in name else f"{library.ns}::{name.partition('.')[0]}"
    if name in counts:
        counts[name] += 1


def _registered(_result: None, library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **_: Any) -> None:
    if (dispatch_key or library.dispatch_key) not in _LIVE_KEYS:
        _count(library, op_name)


def _destroyed(library: Any) -> None:
    for kernel in library._op_impls:
        _count(library, kernel.split("/")[1])


def make_guards(trace: Trace) -> Iterator[Any]:
    for name, stack in trace.topic("registrations").items():
        yield strict_guard(Label("OPERATOR_RULES", name), None, stack, _require_count, name)


def _require_count(root: GuardCursor, name: str) -> None:
    count = root.held(counts, "registrations").step(
        "dict_getitem", f"registrations[{name!r}]", counts[name], name
    )
    count.add("equals_match", f"no kernel has been registered for {name}", count.value)
