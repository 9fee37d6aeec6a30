"""What an `import` finds, which globals the compiled function has, and the standard library's globals."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any

from torch._dynamo import symbolic_convert
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import DictGetItemSource, GlobalSource, SkipGuardSource
from torch._dynamo.variables.builder import VariableBuilder

from tripguard import _core
from tripguard._dynamo.hooks import survey
from tripguard._engine import guards
from tripguard._objects import owners

from ..framework import (
    PASS,
    GuardCursor,
    Label,
    Patches,
    Trace,
    assume,
    assumed,
    manifest,
    strict_guard,
    traces_strictly,
)
from ..framework.trace import names_along

_SIGNATURES = (inspect.Signature, inspect.Parameter)


def install(patches: Patches) -> None:
    patches.instead(manifest.MODULE_IMPORTED, _module_source)
    patches.instead(manifest.INLINED_GLOBAL, _global_source)
    patches.around(manifest.INLINED_GLOBAL, _guarded_global)
    patches.after(manifest.VALUE_WRAPPED, _guarded_signature)


def _guarded(source: Any, tx: Any) -> Any:
    if type(source) is not SkipGuardSource or not traces_strictly(tx):
        return source
    assumed().unskipped.add(source.base.name)
    return source.base


def _guarded_global(original: Any, tx: Any, name: str) -> Any:
    """Keep the guards that stock drops on the globals of any module with a name from the standard library."""
    namespace, variable, source = original(tx, name)
    return namespace, variable, _guarded(source, tx)


def _guarded_signature(variable: Any, builder: Any, value: object) -> None:
    """Keep the guards that stock drops on the parts of an `inspect.Signature` or `inspect.Parameter`."""
    if type(value) in _SIGNATURES:
        variable.source = _guarded(variable.source, builder.tx)


def _is_outdated(name: str) -> bool:
    """Whether Dynamo's cached import, the first under this name, is no longer what `sys.modules` has."""
    return name not in sys.modules or symbolic_convert._import_module(name) is not sys.modules[name]


def _module_source(original: Any, tx: Any, name: str, module: Any = None) -> Any:
    instruction = tx.current_instruction
    if instruction.opname != "IMPORT_NAME" or not owners.is_users(name) or not traces_strictly(tx):
        return PASS
    # `import a.b` gives `a`, and has `a.b` looked up as well.
    for key in {name, instruction.argval if instruction.argval.startswith(f"{name}.") else name}:
        assume(Label("IMPORTED_MODULE", key), None, _require_module, key)
    # From 2.16 the caller passes the module.
    if module is not None or name not in sys.modules or not _is_outdated(name):
        return PASS
    alias = tx.output.install_global_by_id(f"__import_{name.replace('.', '_dot_')}", sys.modules[name])
    tx.output.update_co_names(alias)
    return GlobalSource(alias)


def _global_source(original: Any, tx: Any, name: str) -> Any:
    """Read an inlined function's own globals, where stock would read another module that has their name."""
    namespace, module = tx.f_globals, tx.f_globals.get("__name__")
    if not isinstance(module, str) or not owners.is_users(module) or "torch_package" in module:
        return PASS
    is_registered = module in sys.modules and vars(sys.modules[module]) is namespace
    is_right = not _is_outdated(module) if is_registered else survey.release() >= 16
    if is_right or not traces_strictly(tx):
        return PASS
    source = GlobalSource(tx.output.install_global_by_id("___unnamed_scope", namespace))
    return namespace, VariableBuilder(tx, source)(namespace), DictGetItemSource(source, name)


def make_guards(trace: Trace) -> Iterator[Any]:
    if not isinstance(trace.output, OutputGraph):  # saved code is being loaded, with a copy of its globals
        return
    label = Label("OWN_GLOBALS", "__globals__")
    yield strict_guard(label, None, None, _require_globals, trace.output.global_scope)
    if trace.assumed.unskipped:
        trace.mark_strict(lambda it: _is_skipped_by_stock(trace, it.originating_source))


def _is_skipped_by_stock(trace: Trace, source: Any) -> bool:
    found = trace.assumed.unskipped.keys() & (names := names_along(source))
    # Of a signature, stock does guard the object itself.
    return bool(found) and not (found == {names[0]} and type(trace.value(source)) in _SIGNATURES)


def _require_globals(root: GuardCursor, namespace: dict[str, Any]) -> None:
    """Guard the frame's globals: functions with one code share entries. PyTorch's entry keeps them alive."""
    code = root.builder.f_code
    guard = guards.FrameGlobals(id(code), _core.frame_size(code), id(namespace))
    root.require(guard, "the globals are the same")


def _require_module(root: GuardCursor, name: str) -> None:
    if name in sys.modules:
        root.held(sys, "sys").attribute("modules").item(name).require_same()
