"""Python that runs when the backend traces a node of the graph: Dynamo only notes that it is called.

That is PyTorch's own Python, such as `F.relu`, and the user's: `allow_in_graph` and `nonstrict_trace`
functions, the rules of custom operators, `__torch_dispatch__`. What it can read is found from Dynamo's graph,
and not from the backend's run, so the guards are the same when the backend's cache hits.
"""

import collections
import os
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._library import custom_ops, simple_registry
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from tripguard._dynamo import operators
from tripguard._dynamo.assumptions import Guarded
from tripguard._objects import owners

from ..framework import (
    GuardCursor,
    Label,
    Patches,
    Trace,
    assumed,
    backend_key,
    manifest,
    strict_guard,
    traces_strictly,
)
from . import backend_settings, classes, registrations
from .reach import running
from .reach.paths import Fact
from .reach.walk import Walk

_RULES = ("_abstract_fn", "_vmap_fn", "_torch_dispatch_fns")
_GRADIENT_RULES = ("_backward_fn", "_setup_context_fn")


def install(patches: Patches) -> None:
    patches.before(manifest.NODE_MADE, _node_made)
    patches.before(manifest.TORCH_FUNCTION_CALL, _function_called)
    patches.before(manifest.CONSTANT_RESULT, _constant_result)
    patches.around(manifest.NODE_RUN, _run_node)
    patches.before(manifest.BACKEND_CALLED, _compiling)
    patches.after(manifest.BACKEND_CALLED, _compiled)
    backend_key.install(patches)


def start_at(value: object, *names: str, topic: str = "untraced") -> None:
    """Note that `value`, or this attribute of it, runs unseen by Dynamo."""
    if (key := (id(value), names)) not in _topic(topic):
        _topic("untraced values")[id(value)] = value
        _topic(topic).add(key)


def _node_made(tracer: Any, kind: str, target: Any, *args: Any, **kwargs: Any) -> None:
    if kind == "call_function":
        start_at(target)


def _function_called(variable: Any, *args: Any, **kwargs: Any) -> None:
    start_at(function := variable.value)
    if variable.source and type(function) is types.FunctionType and owners.is_users(function.__module__):
        _topic("graph functions").add((variable.source, id(function)))


def _constant_result(tx: Any, function: Any, name: str, args: Any, kwargs: Any) -> None:
    """Dynamo itself runs this one, whatever the backend."""
    objects = [vars(it).get("value") for it in (*args, *kwargs.values()) if it.source is not None]
    for value in (function, *(it for it in objects if owners.is_users(type(it).__module__))):
        start_at(value, topic="run by Dynamo")


def _ran() -> running.Ran:
    ran: running.Ran = _topic("untraced state").setdefault("ran", running.Ran())
    return ran


def _is_nonstrict(target: object) -> bool:
    """The function that it runs is its first argument."""
    return "flat_apply" in getattr(target, "__name__", "")


def _has_hidden_kernels(target: object) -> bool:
    if isinstance(target, torch._ops.OpOverloadPacket | torch._ops.OpOverload):
        return not operators.is_builtin(target) and operators.name_of(target) not in custom_ops.OPDEFS
    module = getattr(target, "__globals__", {}).get("__name__") or getattr(target, "__module__", None)
    # Dynamo puts `nonstrict_trace` functions, and autograd functions that it does not trace, behind its own.
    is_wrapper = str(module).startswith("torch._dynamo.") or _is_nonstrict(target)
    return is_wrapper or owners.is_users(module or "torch")


def _run_node(original: Any, tracer: Any, node: Any, args: Any, *rest: Any) -> Any:
    """Dynamo runs each node on fake tensors. Where that may reach code of the user's, it is watched once."""
    subclasses = tuple(
        type(it) for it in args if is_traceable_wrapper_subclass(it) and owners.is_users(type(it).__module__)
    )
    watched, key = (
        _topic("watched nodes"),
        (id(node.target), subclasses, node.args[:1] * _is_nonstrict(node.target)),
    )
    if key in watched or not (subclasses or _has_hidden_kernels(node.target)):
        return original(tracer, node, args, *rest)
    watched[key] = node.target
    with _ran().watching():
        return original(tracer, node, args, *rest)


def _start_at_rules(walk: Walk, operator: Any) -> None:
    name = operators.name_of(operator)
    registrations.rely_on(name)
    if definition := custom_ops.OPDEFS.get(name):
        autocast = [it for it in vars(definition) if it.startswith("_autocast")]
        fields = [*_RULES, *autocast, *(_GRADIENT_RULES if torch.is_grad_enabled() else ())]
        walk.start_at_fields(definition, *fields)
    entry = simple_registry.singleton.find(name)
    walk.start_at_fields(entry.torch_dispatch_rules, "_data")
    walk.start_at_fields(entry.fake_impl, "kernels")


def _follow_operators(walk: Walk) -> None:
    """An operator's rules may call further operators."""
    while operator := next((it for it, is_done in walk.operators.items() if not is_done), None):
        walk.operators[operator] = True
        if not operators.is_builtin(operator):
            _start_at_rules(walk, operator)


def _walk(ran: running.Ran, stacks: dict[Fact, Any]) -> Walk:
    walk, values = Walk(ran.codes), _topic("untraced values")
    for (address, names), stack in list(_topic("untraced").items()):
        walk.start_at(values[address], *(("attribute", it) for it in names))
        stacks |= dict.fromkeys(walk.new_facts(), stack)
    return walk


def _follow_dispatchers(walk: Walk, ran: running.Ran) -> None:
    for rule in ran.rules:
        if isinstance(rule, torch.dtype):
            backend_key.add(f"autocast to {rule}")
        elif not isinstance(rule, torch.library.CustomOpDef):
            walk.start_at_fields(rule, *_GRADIENT_RULES)
    for cls in ran.functions:
        walk.start_at(cls)
    for update in ran.updates:
        walk.note_update(*update)
    _follow_operators(walk)
    for function in ran.functions_with([it for it in ran.codes if not walk.has_reached(it)]):
        walk.start_at(function)
    _follow_operators(walk)
    if any(name in code.co_names for code in ran.codes for name in ("open", "read_text", "read_bytes")):
        assumed().unseen.add("its untraced code reads a file")
        _bypass()
    if not ran.is_complete:
        assumed().unseen.add("a profiler kept Tripguard from watching its custom operators")
        _bypass()


def _compiling(output: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    for (address, name), use in list(assumed().scratch.class_uses.items()):
        cls = assumed().scratch.tensor_classes.get(address)
        if cls and use is classes.Use.OPAQUE and name != "__torch_function__":
            start_at(cls, name)
    stacks: dict[Fact, Any] = {}
    with torch._C.DisableTorchFunction():
        walk = _walk(_ran(), stacks)
        _follow_dispatchers(walk, _ran())
        facts = {it: stacks.get(it) for it in walk.facts()}
        # Two closures of one function have paths that read the same, so their order tells them apart.
        seen = collections.Counter[str]()
        for fact in facts:
            seen[place := f"{fact.path} {fact.claim}"] += 1
            backend_key.add(f"{text} #{seen[place]}") if (text := fact.text()) else _bypass()
    for name in sorted(walk.environment):
        assumed().environment.add(os.environ.encodekey(name))
        backend_key.add(f"{name}={os.environ.get(name)}")
    names = {operators.name_of(it).partition("::")[2] for it in walk.operators} | walk.builtins
    backend_settings.rely_on(names, module, output.compiler_fn)
    if walk.is_cut_short:
        assumed().unseen.add("its untraced code reaches too many objects to guard them all")
        _bypass()
    assumed().untraced.update(facts)
    if not traces_strictly(output.root_tx):
        assumed().backend_key.texts.clear()


def _compiled(compiled: Any, output: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    if compiled is module or getattr(compiled, "__self__", None) is module:  # the graph runs as it is, live
        for topic in ("untraced facts", "backend settings", "registrations"):
            _topic(topic).clear()


def make_guards(trace: Trace) -> Iterator[Any]:
    # The graph holds the function itself. Stock would take any other closure with the same code for it.
    for (source, address), stack in _topic("graph functions", trace.assumed).items():
        if id(trace.value(source)) == address:
            yield strict_guard(Label("UNTRACED_CODE", source.name), source, stack, GuardCursor.require_same)
    facts, walk, values = dict(trace.assumed.untraced), Walk(), _topic("untraced values", trace.assumed)
    for (address, _), stack in _topic("run by Dynamo", trace.assumed).items():
        walk.start_at(values[address])
        facts = facts | dict.fromkeys(walk.new_facts(), stack)
    own_state = set(walk.all_facts) - set(walk.facts())
    trace.assumed.environment.update(dict.fromkeys(map(os.environ.encodekey, walk.environment)))
    for fact, stack in facts.items():
        # What changed while the backend ran the code is that code's own state.
        if fact not in own_state and fact.holds():
            yield strict_guard(Label("UNTRACED_CODE", str(fact.path)), None, stack, fact.require)


def _bypass() -> None:
    assumed().backend_key.may_be_shared = False
    assumed().of_this_process.add("its untraced code reads an object that only its identity tells apart")


def _topic(name: str, record: Any = None) -> Any:
    scratch = (record or assumed()).scratch
    scratch.recorder = scratch.recorder or collections.defaultdict(Guarded)
    return scratch.recorder[name]
