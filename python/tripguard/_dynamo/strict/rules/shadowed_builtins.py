"""A new global that hides a builtin, and a constant that the program has put among the builtins."""

import builtins
from collections.abc import Iterator
from typing import Any

from ..framework import GuardCursor, Label, Patches, Trace, assumed, manifest, strict_guard
from . import values


def install(patches: Patches) -> None:
    patches.before(manifest.LOAD_BUILTIN, _loaded)


def _loaded(tx: Any, instruction: Any) -> None:
    # Dynamo's own functions are stand-ins that eager code never runs.
    if not str(tx.f_globals.get("__name__")).startswith("torch._dynamo."):
        assumed().scratch.namespaces[id(tx.f_globals)] = tx.f_globals
        assumed().builtins.add((id(tx.f_globals), instruction.argval))


def make_guards(trace: Trace) -> Iterator[Any]:
    for (address, name), stack in trace.assumed.builtins.items():
        namespace = trace.assumed.scratch.namespaces[address]
        if name not in namespace:
            yield strict_guard(Label("SHADOWED_BUILTIN", name), None, stack, _require_unset, namespace, name)


def _require_unset(root: GuardCursor, namespace: dict[str, object], name: str) -> None:
    root.held(namespace, f"vars({namespace.get('__name__', 'namespace')})").require_absent(name)
    if not callable(vars(builtins).get(name, callable)):  # stock guards only those that can be called
        values.require_exact(root.held(vars(builtins), "builtins").item(name))
