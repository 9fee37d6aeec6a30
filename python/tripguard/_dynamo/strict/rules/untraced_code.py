"""Python that runs when the backend traces a node of the graph: Dynamo only notes that it is called.

That is PyTorch's own Python, such as `F.relu`, and the user's: `allow_in_graph` and `nonstrict_trace`
functions, the rules of custom operators, `__torch_dispatch__`. This rule has `_dynamo/untraced` watch it run,
and guards what it has read.
"""

import contextlib
import dataclasses
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._C._dynamo import eval_frame as frame_hooks
from torch._subclasses import FakeTensor
from torch.utils.weak import WeakIdKeyDictionary

from tripguard import _core
from tripguard._dynamo import extensions, operators
from tripguard._dynamo.assumptions import Assumptions
from tripguard._dynamo.untraced import cache_checks, steps
from tripguard._dynamo.untraced.facts import ENVIRONMENT, LOCKS, Fact
from tripguard._dynamo.untraced.frames import Recorder, is_watched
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
    tracer,
    traces_strictly,
)
from . import backend_settings, classes, fact_guards, registrations

_SEPARATOR = " #reads "
_NEVER = "never"
_PLAIN_ARGUMENTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
_reads = WeakIdKeyDictionary()
"""By shape environment, which lasts until the backward graph has been compiled and cached. The value is a
`_Watch` while the backend runs, and afterwards the text of its facts."""


@dataclasses.dataclass
class _Watch:
    """Of one compile."""

    graph: Recorder = dataclasses.field(default_factory=Recorder)
    constants: Recorder = dataclasses.field(default_factory=Recorder)
    """Of the functions under `assume_constant_result`. Dynamo itself runs those, whatever the backend."""
    methods: Recorder = dataclasses.field(default_factory=Recorder)
    """Of the methods of opaque objects, which Dynamo runs too."""
    declared: Recorder = dataclasses.field(default_factory=Recorder)
    """Of those objects' `guard_fn`. What it reads is left to stock's guard on its result."""
    sources: dict[tuple[int, Any], None] = dataclasses.field(default_factory=dict)
    """Where Dynamo found some of the roots, each with the root's address."""
    plain_calls: set[object] = dataclasses.field(default_factory=set)
    """The nodes that have been watched and have run none of the user's code, as `_describe` gives them."""
    module: Any = None
    is_live: bool = True
    """Whether the compiled code may call the graph's functions themselves."""
    taken_on: list[str] = dataclasses.field(default_factory=list)
    """The reads of earlier compiles whose code this one uses, as `_written` gave them."""

    def written(self) -> list[str] | None:
        """All that the graph's untraced code has read. None if no later compile could check it."""
        return None if (reads := _written(self)) == _NEVER else [reads, *self.taken_on]

    def take_on(self, texts: Sequence[str], also_holds: Callable[[], object] = lambda: True) -> bool:
        """Whether untraced code would read the same now. If so, those reads become this compile's."""
        with torch._C.DisableTorchFunction():
            found = [cache_checks.checked(it, self.graph) for it in texts]
        if not all(it and _in_force(self, *it[1][:2]) == it[1][2] for it in found) or not also_holds():
            return False
        for facts, (operator_names, function_names, _) in filter(None, found):
            self.graph.operators.update(operator_names)
            self.graph.functions.update(function_names)
            _note(assumed(), facts, self.graph)
        self.taken_on += texts
        self.is_live = False
        return True


def install(patches: Patches) -> None:
    _core.connect_evaluator(frame_hooks.set_eval_frame, frame_hooks.get_eval_frame_callback)
    patches.before(manifest.TORCH_FUNCTION_CALL, _function_called)
    patches.before(manifest.VALUE_WRAPPED, _wrapped)
    patches.after(manifest.CLOSURE_MADE, _closure_made)
    patches.around(manifest.CONSTANT_RESULT, _constant_result)
    patches.around(manifest.NODE_RUN, _run_node)
    patches.around(manifest.BACKEND_CALLED, _compile)
    patches.around(manifest.RECORD_GUARDED, _record_guards)
    patches.around(manifest.RECORD_TESTED, _record_fits)
    patches.around(manifest.RECORD_CACHED, _cache_record)
    patches.after(manifest.GLOBAL_ADDED, lambda added, *_: steps.added_globals.add(added.name))
    patches.after(manifest.MODULE_IMPORTED, _module_imported)
    backend_key.install(patches)


def _module_imported(_source: Any, tx: Any, *_: Any, **__: Any) -> None:
    steps.added_globals.update(tx.output.import_sources)


def current_watch() -> _Watch:
    scratch = assumed().scratch
    scratch.watch = scratch.watch or _Watch()
    return scratch.watch  # type: ignore[no-any-return]


def _is_on() -> bool:
    return bool(tx := tracer()) and traces_strictly(tx)


def _function_called(variable: Any, *args: Any, **kwargs: Any) -> None:
    # A wrapper of PyTorch's counts too, since it takes the `__module__` of what it wraps.
    if type(function := variable.value) is types.FunctionType and owners.is_users(function.__module__):
        _start_at(current_watch().graph, function)
        if variable.source:
            assumed().graph_functions.add((variable.source, id(function)))


def _start_at(seen: Recorder, function: object) -> None:
    if id(function) not in seen.made:
        seen.start_at(function)


def _wrapped(builder: Any, value: object) -> None:
    if type(value) is types.FunctionType and "_dynamo_marked_constant" in vars(value):
        current_watch().sources[id(value), builder.source] = None


def _closure_made(function: object, *_: Any, **__: Any) -> None:
    """Dynamo makes a real function of one that the traced code defines. It is gone after the compile."""
    current_watch().graph.note_made(function)
    current_watch().constants.note_made(function)


def _constant_result(original: Any, tx: Any, function: Any, name: str, args: Any, kwargs: Any) -> Any:
    watch, tracked = current_watch(), tx.output.side_effects.id_to_variable
    given = (vars(it.realize()).get("value") for it in (*args, *kwargs.values()))
    for value in (getattr(function, "__self__", None), *given):
        if (variable := tracked.get(id(value))) is not None and variable.source is not None:
            watch.constants.start_at(value)
            watch.sources[id(value), variable.source] = None
    _start_at(watch.constants, getattr(function, "__func__", function))
    with watch.constants.watching(is_in_a_node=True):
        return original(tx, function, name, args, kwargs)


def _start_at_target(seen: Recorder, target: Any) -> None:
    if isinstance(target, operators.KINDS):
        seen.use_operator(target)
    elif type(target) is types.BuiltinFunctionType:
        seen.functions.add(target.__name__)
    elif type(target) is types.FunctionType and is_watched(target):
        _start_at(seen, target)


def _describe(value: Any) -> object:
    """All that PyTorch's Python can tell of an argument. Anything but a plain one is equal to nothing."""
    if type(value) is FakeTensor and not value._has_symbolic_sizes_strides and value.layout is torch.strided:
        return value.shape, value.stride(), value.dtype, value.fake_device, value.requires_grad
    if isinstance(value, tuple | list):
        return type(value), *map(_describe, value)
    return (type(value), value) if type(value) in _PLAIN_ARGUMENTS else object()


def _run_node(original: Any, root: Any, node: Any, args: Any, kwargs: Any, *rest: Any) -> Any:
    """Dynamo runs each node on fake tensors, and compiles in the sizes that come out.

    Layers repeat the same calls to PyTorch, which then reads the same again. Only the first is watched here.
    """
    if not _is_on():
        return original(root, node, args, kwargs, *rest)
    watch, modes = current_watch(), (torch.is_grad_enabled(), torch._C._is_any_autocast_enabled())
    with torch._C.DisableTorchFunction():
        target = node.target if node.op == "call_method" else id(node.target)
        call = target, modes, _describe((args, *kwargs.items()))
    if call in watch.plain_calls:
        return original(root, node, args, kwargs, *rest)
    seen, users_frames = watch.graph, watch.graph.users_frames
    if node.op == "call_function":
        _start_at_target(seen, node.target)
    elif node.op == "call_method":
        seen.attribute(args[0], node.target)
    with seen.watching(is_in_a_node=True):
        result = original(root, node, args, kwargs, *rest)
    if seen.users_frames == users_frames:
        watch.plain_calls.add(call)
    return result


def _compile(original: Any, output: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_on():
        return original(output, module, *args, **kwargs)
    record, watch = assumed(), current_watch()
    seen, watch.module = watch.graph, module
    for (address, name), use in list(record.scratch.class_uses.items()):
        cls = record.scratch.tensor_classes.get(address)
        if cls and use is classes.Use.OPAQUE and name != "__torch_function__":
            record.scratch.tensor_lookups.append((cls, name))
    for cls, name in record.scratch.tensor_lookups:
        seen.start_at(cls)
        seen.look_up(cls, name)
    for node in operators.nodes_in(module):
        if node.op == "call_function":  # Dynamo adds some without running them
            _start_at_target(seen, node.target)
    backend_key.add("with the reads of untraced code")
    for dtype in seen.autocast_dtypes:
        backend_key.add(f"autocast to {dtype}")
    for text in _in_force(watch, seen.operators, seen.functions):
        backend_key.add(text)
    seen.names_roots = False
    _reads[output.shape_env] = watch
    try:
        with seen.watching(is_in_a_node=False):
            compiled = original(output, module, *args, **kwargs)
    finally:
        del _reads[output.shape_env]
    if record.scratch.runs_live:
        return compiled
    watch.is_live &= getattr(output.tracing_context, "fw_metadata", None) is None  # AOTAutograd sets this
    for name in seen.operators:
        registrations.rely_on(name)
    for setting in _settings(watch, seen.functions):
        record.backend_settings.add(setting)
    # A graph that trains is cached with its first backward.
    _reads[output.shape_env] = _written(watch) if any(record.backend_key.awaits_record) else _NEVER
    _note(record, seen.facts_so_far(), seen)
    return compiled


def _settings(watch: _Watch, functions: Iterable[str]) -> dict[Any, str]:
    return backend_settings.in_force(functions, watch.module, tracer().output.compiler_fn)


def _in_force(watch: _Watch, operator_names: Iterable[str], functions: Iterable[str]) -> list[str]:
    """What else the backend's code for these rests on: switches, and the builds of C++ extensions."""
    builds = [f"{it} of {libraries}" for it in sorted(operator_names) if (libraries := extensions.behind(it))]
    return [*_settings(watch, functions).values(), *builds]


def _note(record: Assumptions, facts: list[Fact], seen: Recorder) -> None:
    if not seen.is_complete:
        record.unseen.add("another tool kept Tripguard from watching its untraced code")
    for fact in facts:
        path = fact.path
        if path.parent and path.parent.value is ENVIRONMENT and path.key is not None:
            record.environment.setdefault(path.key, fact.stack)  # that guard keeps the value out of logs
        else:
            record.untraced[fact._replace(stack=None)] = fact.stack
        if fact.fingerprint() is None:
            record.of_this_process.add(
                f"its untraced code relies on {path}, which only its identity tells apart"
            )


# AOTAutograd's cache.


def _written(watch: _Watch) -> str:
    seen, facts = watch.graph, watch.graph.facts_so_far()
    extra = sorted(seen.operators), sorted(seen.functions), _in_force(watch, seen.operators, seen.functions)
    with contextlib.suppress(Exception):  # OfThisProcess, or a key that pickle refuses
        if seen.is_complete:
            return cache_checks.written(facts, seen, extra)
    return _NEVER


def _reads_to_keep() -> _Watch | str | None:
    context = torch._guards.TracingContext.try_get()
    shape_env = context and context.fake_mode and context.fake_mode.shape_env
    return _reads.get(shape_env) if shape_env else None


def _record_guards(original: Any, cache_info: Any) -> str | None:
    guards: str | None = original(cache_info)
    if not (reads := _reads_to_keep()) or backend_key.is_unique(cache_info.cache_key):
        return guards
    if isinstance(reads, _Watch):
        assumed().backend_key.awaits_record[-1:] = [False]
        reads = _written(reads)
    return f"{guards or 'True'}{_SEPARATOR}{reads}"


def _record_fits(original: Any, guards: str, numbers: Any) -> bool:
    guards, _, reads = guards.partition(_SEPARATOR)
    watch = _reads_to_keep()
    if not reads or not isinstance(watch, _Watch):
        return bool(original(guards, numbers))
    if fits := watch.take_on([reads], lambda: original(guards, numbers)):
        assumed().backend_key.awaits_record[-1:] = [False]
    return fits


def _cache_record(original: Any, key: str, record: Any, *args: Any, **kwargs: Any) -> None:
    """One that could never hit would only fill the disk."""
    if not backend_key.is_unique(key) and f"{_SEPARATOR}{_NEVER}" not in (record.guards_expr or ""):
        original(key, record, *args, **kwargs)


def make_guards(trace: Trace) -> Iterator[Any]:
    if (watch := trace.assumed.scratch.watch) is None:
        return
    record = trace.assumed
    _note(record, watch.constants.facts_so_far(), watch.constants)
    _note_methods(record, watch)
    first: dict[int, Any] = {}
    for address, source in (
        *watch.sources,
        *(it[::-1] for it in (*record.graph_functions, *record.opaque_objects)),
    ):
        if id(trace.value(source)) != address:
            continue
        label, stack = Label("UNTRACED_CODE", source.name), record.graph_functions.get((source, address))
        # Stock would take any other closure with the same code for the one that the graph holds.
        if (source, address) in record.graph_functions and (watch.is_live or address not in watch.graph.ran):
            yield strict_guard(label, source, stack, _require_same_function)
        if first.setdefault(address, source).name != source.name:
            yield strict_guard(label, source, stack, GuardCursor.require_alias_of, first[address])
    for fact in fact_guards.distinct(record.untraced):
        label = Label("UNTRACED_CODE", fact.path.way())
        yield strict_guard(label, None, record.untraced[fact], fact_guards.require, fact, first)


def _note_methods(record: Assumptions, watch: _Watch) -> None:
    seen, declared = watch.methods, {_place(it) for it in watch.declared.facts_so_far() if it.path.parent}
    facts = [it for it in seen.facts_so_far() if _place(it) not in declared]
    # Each object may have a lock of its own, and which one it is has no bearing on the answer.
    _note(record, [it._replace(claim="type") if type(it.path.value) in LOCKS else it for it in facts], seen)
    if seen.unknown_calls or seen.has_own_state():
        record.unseen.add("a method of an opaque object keeps state of its own, or calls unknown code in C")


def _place(fact: Fact) -> tuple[object, ...]:
    path = fact.path
    return id(path.parent and path.parent.value), path.step, type(path.key), path.key


def _require_same_function(cursor: GuardCursor) -> None:
    function = cursor.value
    if function.__closure__ or function.__defaults__ or function.__kwdefaults__ or vars(function):
        cursor.require_same()
    else:
        cursor.require_code()
        cursor.attribute("__globals__").require_same()
