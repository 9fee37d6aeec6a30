"""Kernels that are registered for a custom operator after it has been compiled in.

The dispatcher holds them, where no guard can look. So each registration is counted.
"""

from collections.abc import Iterator
from typing import Any

from tripguard._dynamo.operators import name_of, registrations

from ..framework import GuardCursor, Label, Patches, Trace, assumed, manifest, strict_guard

# These kernels are called while the compiled code runs.
_LIVE_KEYS = ("CPU", "CUDA", "XPU", "MPS", "XLA", "HPU", "PrivateUse1")


def rely_on(name: str) -> None:
    registrations.setdefault(name, 0)
    assumed().operator_rules.add(name)


def install(patches: Patches) -> None:
    for name in registrations.keys() - {"__name__"}:  # nothing was counted while Tripguard was off
        registrations[name] += 1
    patches.after(manifest.KERNEL_REGISTERED, _registered)
    patches.before(manifest.LIBRARY_DESTROYED, _destroyed)


def _count(library: Any, operator: Any) -> None:
    name = operator if isinstance(operator, str) else name_of(operator)
    name = name.partition(".")[0] if "::" in name else f"{library.ns}::{name.partition('.')[0]}"
    if name in registrations:
        registrations[name] += 1


def _registered(_result: None, library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **_: Any) -> None:
    if (dispatch_key or library.dispatch_key) not in _LIVE_KEYS:
        _count(library, op_name)


def _destroyed(library: Any) -> None:
    for kernel in library._op_impls:
        _count(library, kernel.split("/")[1])


def make_guards(trace: Trace) -> Iterator[Any]:
    for name, stack in trace.assumed.operator_rules.items():
        yield strict_guard(Label("OPERATOR_RULES", name), None, stack, _require_count, name)


def _require_count(root: GuardCursor, name: str) -> None:
    count = root.held(registrations, "registrations").step(
        "dict_getitem", f"registrations[{name!r}]", registrations[name], name
    )
    count.add("equals_match", f"no kernel has been registered for {name}", count.value)
