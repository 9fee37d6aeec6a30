"""A module's first hook, and hooks that are registered for all modules."""

from collections.abc import Iterator
from typing import Any

from torch._dynamo.eval_frame import OptimizedModule
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.variables.misc import DelayGraphBreakVariable
from torch.nn.modules import module as module_globals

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

_EMPTY = "EMPTY_NN_MODULE_HOOKS_DICT"
_HOOKS = [f"_{way}{when}_hooks" for way in ("forward", "backward") for when in ("_pre", "")]
_GLOBAL_HOOKS = [f"_global{it}" for it in _HOOKS]


def install(patches: Patches) -> None:
    patches.before(manifest.MODULE_CALL, lambda *_, **__: assumed().module_calls.add(None))
    patches.instead(manifest.VALUE_WRAPPED, _compiled_module)


def _compiled_module(original: Any, builder: Any, value: object) -> Any:
    """Break the graph at a compiled module whose wrapper has hooks. Stock traces past it, and drops them."""
    if type(value) is not OptimizedModule or not traces_strictly(builder.tx):
        return PASS
    label = Label(_EMPTY, "OptimizedModule.hooks", OptimizedModule)
    assume(label, builder.source, _require_wrapper_hooks, of=OptimizedModule)
    if not any(vars(value).get(it) for it in _HOOKS):
        return PASS
    builder.install_guards(GuardBuilder.TYPE_MATCH)
    assumed().unseen.add("it calls a compiled module whose wrapper has hooks, which stock does not run")
    return DelayGraphBreakVariable(source=builder.source, msg="This compiled module's wrapper has hooks")


def covers(trace: Trace, source: Any) -> bool:
    """Whether this is an empty dict of hooks, of which the guards here take care."""
    is_global = trace.assumed.module_calls and getattr(source, "member", None) in _GLOBAL_HOOKS
    return bool(trace.stock_guards(source, _EMPTY) or (is_global and not trace.value(source)))


def make_guards(trace: Trace) -> Iterator[Any]:
    # Stock makes guards on empty hook dicts, but skips them. Ours replace them: `relax` needs a label.
    dormant = trace.of_kind(_EMPTY)
    trace.guards = [guard for guard in trace.guards if guard.create_fn_name() != _EMPTY]
    empty = {guard.name for guard in dormant}
    for guard in dormant:
        # The options of hooks matter only where there are hooks.
        if guard.name.endswith("_with_kwargs") and guard.name.removesuffix("_with_kwargs") in empty:
            continue
        source = guard.originating_source
        owner = type(trace.value(source.base))
        label = Label(_EMPTY, f"{owner.__name__}.{source.member}", owner)
        yield strict_guard(label, source, guard.user_stack, _require_empty)
    for stack in trace.assumed.module_calls.values():
        for name in _GLOBAL_HOOKS:
            yield strict_guard(Label("GLOBAL_MODULE_HOOKS", name), None, stack, _require_global_hooks, name)


def _require_global_hooks(root: GuardCursor, name: str) -> None:
    root.held(module_globals, module_globals.__name__).attribute(name).require_length()


def _require_wrapper_hooks(wrapper: GuardCursor) -> None:
    attributes = wrapper.instance_dict(vars(wrapper.value))
    for name in _HOOKS:
        attributes.item(name, f"{wrapper.text}.{name}").require_length()


def _require_empty(hooks: GuardCursor) -> None:
    hooks.add("dict_length_check", f"len({hooks.text}) == 0", 0)
