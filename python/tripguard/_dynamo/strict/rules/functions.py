"""Functions and classes that Dynamo takes from a variable, and then guards weakly or not at all."""

import types
import weakref
from collections.abc import Iterator
from typing import Any

from torch._dynamo.source import AttrSource, TypeSource
from torch._dynamo.variables import functions
from torch.utils._contextlib import _DecoratorContextManager

from tripguard._objects.lookups import is_mutable

from ..framework import UNREACHABLE, GuardCursor, Label, Patches, Trace, assumed, manifest, strict_guard
from ..framework.trace import takes_guards
from . import classes

_BY_IDENTITY = (type, types.MethodDescriptorType, types.WrapperDescriptorType)
_IDENTITY_GUARDS = ("ID_MATCH", "CLASS_MATCH", "BUILTIN_MATCH", "FUNCTION_MATCH", "CLOSURE_MATCH")


def install(patches: Patches) -> None:
    codes: weakref.WeakKeyDictionary[Any, types.CodeType] = weakref.WeakKeyDictionary()

    def inlined(variable: Any, *args: Any, **kwargs: Any) -> None:
        function, source = variable.fn, variable.get_source()
        if type(function) is not types.FunctionType:
            return
        # Stock remembers a function's parameters even after its code has been replaced.
        if codes.get(function) is not function.__code__:
            codes[function] = function.__code__
            getattr(functions, "_spec_cache", {}).pop(function, None)
        if source is None:
            assumed().scratch.folded_functions.add(id(function))
        elif not str(function.__module__).startswith("torch._dynamo.polyfills"):
            assumed().inlined_functions.add((source, id(function)))

    patches.before(manifest.FUNCTION_INLINED, inlined)
    patches.after(manifest.VALUE_WRAPPED, _wrapped)


def _wrapped(variable: Any, builder: Any, value: object) -> None:
    kind = type(value)
    if issubclass(kind, _BY_IDENTITY) or kind is types.FunctionType:
        # A skipped function is fetched from its source on each call.
        if not isinstance(variable, functions.SkipFunctionVariable):
            assumed().callables.add(builder.source)
        if isinstance(value, type):
            classes.rely_on(value, existing=True)
    elif kind is types.MethodType and issubclass(type(value.__self__), _DecoratorContextManager):  # type: ignore[attr-defined]
        # A decorator such as `torch.no_grad()` keeps its `clone`. Stock only checks that this is a method.
        assumed().callables.add(TypeSource(AttrSource(builder.source, "__self__")))
    elif is_mutable(kind) and not hasattr(kind, "__torch_dispatch__"):
        classes.rely_on(kind, existing=True)


def make_guards(trace: Trace) -> Iterator[Any]:
    methods = classes.pinned_functions(trace)
    done = set()
    for (source, address), stack in trace.assumed.inlined_functions.items():
        if address not in methods and id(trace.value(source)) == address and source.name not in done:
            done.add(source.name)
            guarded = bool(trace.stock_guards(source, *_IDENTITY_GUARDS))
            yield strict_guard(Label("CALLABLE_MATCH", source.name), source, stack, _require_inlined, guarded)
    for source, stack in trace.assumed.callables.items():
        if not takes_guards(source) or source.name in done or trace.stock_guards(source, *_IDENTITY_GUARDS):
            continue
        value = trace.value(source)
        if value is UNREACHABLE or _is_pinned_class(trace, source):
            continue
        done.add(source.name)
        if type(value) is types.FunctionType:
            yield strict_guard(Label("CALLABLE_MATCH", source.name), source, stack, GuardCursor.require_code)
        elif issubclass(type(value), _BY_IDENTITY):
            label = Label("CALLABLE_MATCH", source.name, value if isinstance(value, type) else None)
            yield strict_guard(label, source, stack, GuardCursor.require_same)


def _is_pinned_class(trace: Trace, source: Any) -> bool:
    """Whether `source` is the class of a value whose type stock guards."""
    is_class = isinstance(source, TypeSource) or getattr(source, "member", None) == "__class__"
    return is_class and bool(trace.stock_guards(source.base, "TYPE_MATCH", "TENSOR_MATCH"))


def _require_inlined(cursor: GuardCursor, code_is_guarded: bool) -> None:
    if not code_is_guarded:
        cursor.require_code()
    # Stock reads an inlined function's globals from the namespace that it had while tracing.
    cursor.attribute("__globals__").require_same()
