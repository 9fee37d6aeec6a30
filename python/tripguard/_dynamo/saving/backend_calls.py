"""Decides what to save of one call of the backend, and calls the backend again on loading where need be.

The backend's result is saved only if guards cover all that went into it. Otherwise Dynamo's graph is saved,
and loading gives that to the backend, as Dynamo would have. The entry's guards are those of the first call,
so the entry is rejected if the second assumes anything more.
"""

import contextlib
import copy
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._dynamo import convert_frame, eval_frame, graph_bytecode_inputs, symbolic_convert, utils
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr
from torch._guards import CompileContext, compile_context, tracing
from torch.fx._lazy_graph_module import _make_graph_module, _use_lazy_graph_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves

from tripguard._dynamo import assumptions, extensions, inductor, names, operators
from tripguard._dynamo.hooks.patches import first_line
from tripguard._dynamo.saving import fakes, fx_graphs, graphs, kernels, settings, shared_graphs, texts
from tripguard._dynamo.saving.errors import NotSaveable, Rejected
from tripguard._dynamo.saving.pickles import Pickled, pickled
from tripguard._dynamo.saving.writing import READER, Call, Writer
from tripguard._dynamo.strict.framework import SourceValues
from tripguard._dynamo.untraced import facts
from tripguard._objects import fingerprints, owners

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter, torch._subclasses.FakeTensor)


def _is_known(used: Any) -> bool:
    """Whether guards cover all that the backend may compile in of a function that it runs."""
    if issubclass(type(used), operators.KINDS):
        return extensions.is_pytorchs(operators.name_of(used))
    if issubclass(type(used), torch._ops.HigherOrderOperator):
        return used.name() in operators.OF_GRAPHS
    if type(used) is types.FunctionType:  # as when a program has replaced a function that `F.relu` calls
        return owners.of_namespace(used.__globals__) not in owners.USERS
    return (
        type(used) is not types.BuiltinFunctionType
        or not used.__module__
        or not owners.is_users(used.__module__)
    )


def _is_plain(module: Any, inputs: list[Any]) -> bool:
    nodes = list(operators.nodes_in(module))
    values = tree_leaves([inputs, [it.meta.get("example_value") for it in nodes]])
    is_of_plain_tensors = all(type(it) in _PLAIN_TENSORS for it in values if isinstance(it, torch.Tensor))
    return is_of_plain_tensors and all(_is_known(it.target) for it in nodes)


def _assumed_by(output: Any) -> Iterator[tuple[str, str]]:
    """Each thing but sizes that needs a guard: a text that is the same in any process, and its name."""
    record = assumptions.of(output)
    for fact in record.untraced:
        if (path := fact.path).parent and fact.claim != "nothing":
            if fact.claim == "alias":  # which of two ways is the alias depends on the order of the reads
                fact = fact._replace(claim=facts.claim_of(path.value))
            key = fingerprints.name_of(path.key) or type(path.key).__name__
            yield repr((facts.title(path.parent.value), path.step, key, fact.fingerprint())), str(path)
    for field in (
        "environment",
        "operator_rules",
        "backend_settings",
        "torch_state",
        "unseen",
        "of_this_process",
    ):
        yield from ((f"{field} {it!r}", field.replace("_", " ")) for it in getattr(record, field))
    for guard in output.tracing_context.guards_context.aotautograd_guards:
        yield repr(guard), "which inputs share memory"


def _sources_of(output: Any, module: Any) -> Iterator[Any]:
    """Those that are saved with Dynamo's graph, and after which it names its inputs."""
    yield from (it.meta["grapharg"].source for it in module.graph.find_nodes(op="placeholder"))
    yield from (output.param_name_to_source or {}).values()
    for sources in output.shape_env.var_to_sources.values():
        yield from sources


def _numbered_objects() -> list[Any]:
    table = graph_bytecode_inputs.index_to_external_object_weakref
    objects = [table[it]() for it in range(len(table))]
    return [None, *objects[1:]] if objects and isinstance(objects[0], torch.Stream) else objects


class _Saved(NamedTuple):
    graph: fx_graphs.Snapshot
    fakes: Pickled
    key_texts: list[str]
    tensor_lookups: list[tuple[type, str]]
    overrides_apply: bool
    """Whether `__torch_function__` was in force."""
    shape_guards: Pickled
    assumed: set[str]
    objects: list[Any]
    """What the graph knows by its place in a table of Dynamo's. None stands for the current stream."""


class BackendCall:
    """It holds the user's objects, so it must not outlive the miss."""

    def __init__(self, backend: str, output: Any, module: Any, inputs: list[Any]) -> None:
        self._result = self._unwrapped = NotImplemented
        self._roots: set[int] = set()
        self.has_attention = False
        self._apart: Writer | None = None
        self._output, self._module = output, module
        self._graph = fx_graphs.snapshot(module, is_for_a_backend=True)
        self._overrides_apply = not torch._C._is_torch_function_all_disabled()
        self._fakes: Pickled | NotSaveable
        try:
            self._fakes = fakes.saved(output, module, inputs)
        except NotSaveable as error:
            self._fakes = NotSaveable(*error.args)  # raised only if the graph is to be saved
        self._keys = texts.keys_in(_sources_of(output, module), SourceValues(output).of)
        self.holds_the_graph = False
        """Whether the entry has been written with Dynamo's graph, for a load to give to the backend."""
        self.is_vouched_for = _is_plain(module, inputs)
        # The user's untraced code may ask C for the time or a random number, which no guard sees.
        self.is_vouched_for &= not assumptions.of(output).graph_functions
        # Who turns Inductor's cache off wants it to compile again, as after a change to its lowerings.
        self.is_vouched_for &= backend != "inductor" or inductor.caches_graphs(output.compiler_fn)
        self.recording = graphs.Recording(backend) if self.is_vouched_for and backend != "eager" else None

    def run(self, call: Callable[[], Any]) -> Any:
        record, env = assumptions.of(self._output), self._output.shape_env
        count, targets = len(env.guards), {id(it.target) for it in operators.nodes_in(self._module)}
        with graphs.recording(self.recording):
            self._result = call()
        self._unwrapped = eval_frame.innermost_fn(self._result)  # Dynamo wraps this in a `disable` of its own
        self.stored = shared_graphs.stored_graph(self.recording)
        self.is_vouched_for &= self.recording is None or self.stored.recording is not None
        self.recording = self.stored.recording
        if isinstance(owner := getattr(self._result, "__self__", None), torch.fx.GraphModule):
            self._module = owner  # that of an equal graph, if the code is shared
        self._shape_guards = [it.expr for it in env.guards[count:]]
        self._noted = sorted(record.backend_key.of_inputs), record.scratch.tensor_lookups
        self._assumed = {settings.hashed(text) for text, _ in _assumed_by(self._output)}
        self.is_vouched_for &= all(map(extensions.is_pytorchs, record.operator_rules))
        self.is_vouched_for &= all(_is_known(it.path.value) for it in record.untraced)
        self._roots = {id(it.path.value) for it in record.untraced if it.path.parent is None} - targets
        self.has_attention = any(it.getter == "_get_sdp_priority_order" for it in record.backend_settings)
        self._objects = _numbered_objects()
        if not all(it is None or isinstance(it, torch.nn.Module) for it in self._objects):
            self._fakes = NotSaveable("its graph uses a stream, an event or another object by its number")
        del self._output
        return self._result

    def guess_at(self, value: object) -> names.Name | None:
        """A way to a rule that the backend has run. Loading runs it again, and so finds out a wrong guess."""
        return kernels.guess_at(value) if id(value) in self._roots and not self.is_vouched_for else None

    def dumped(self, dump: Callable[[], dict[str, bytes]]) -> dict[str, bytes]:
        """The parts of the entry's file, with the backend's result if that can be saved."""
        try:
            with contextlib.suppress(graphs.NoRecord):
                return dump()
            self.is_vouched_for = False
            return dump()
        finally:
            self._apart = None  # it refers to this object, and the cycle would keep the call's arguments

    def special(self, writer: Writer, value: Any) -> Call | None:
        """How to write the backend's result and its parts."""
        is_forward = (
            type(value) is types.MethodType and value.__self__ is self._module
        )  # Dynamo binds it anew
        if value is not self._result and value is not self._unwrapped and not is_forward:
            return graphs.special(self.recording, writer, value)
        if not self.is_vouched_for:
            return Call(_compiled, READER, self._saved(writer))
        is_inside = writer is self._apart
        self._apart = apart = writer if is_inside else writer.apart(self.stored.name.encode())
        result = graphs.special(self.recording, apart, value) or fx_graphs.special(apart, value)
        if result is None:
            raise graphs.NoRecord("the backend's result is of an unknown kind")
        if is_inside:
            return result
        code = shared_graphs.written(self.stored, apart, result)
        if not (late := self.recording and self.recording.late):
            return Call(shared_graphs.load, READER, *code)
        try:
            return Call(_either, READER, late, code, self._saved(writer))
        except NotSaveable:
            return Call(_either, READER, late, code, None)

    def _saved(self, writer: Writer) -> _Saved:
        if isinstance(self._fakes, NotSaveable):
            raise copy.copy(self._fakes)  # a traceback on the original would keep the frame alive
        if not all(map(writer.texts.is_public, self._keys)):
            raise NotSaveable(
                "its graph names an input after a dict's key, which would be stored in the clear",
                "Look the input up before the call, or spell the key out in the code",
            )
        how = *self._noted, self._overrides_apply
        shape_guards = pickled(self._shape_guards, lambda _: False)
        self.holds_the_graph = True
        return _Saved(self._graph, self._fakes, *how, shape_guards, self._assumed, self._objects)


def settle_attention() -> None:
    """On some GPUs PyTorch reorders its attention kernels when it first chooses one, as in a trace."""
    if torch.cuda.is_available():
        with torch._subclasses.FakeTensorMode(), contextlib.suppress(RuntimeError):  # if every kernel is off
            torch._fused_sdp_choice(*[torch.empty(1, 1, 8, 8, device="cuda", dtype=torch.half)] * 3)


def _either(reader: Any, late: list[str], code: tuple[Any, ...], saved: _Saved | None) -> Any:
    if all(it in reader.parts for it in late):
        return shared_graphs.load(reader, *code)
    if saved is None:
        raise Rejected("its backward graph has never run")
    return _compiled(reader, saved)


def _compiler(backend: Any) -> Any:
    """The backend as Dynamo calls it."""
    wrapper = DistributedDataParallel._get_active_ddp_module()
    if wrapper is None or utils.get_optimize_ddp_mode() != "ddp_optimizer":
        return backend
    from torch._dynamo.backends.distributed import DDPOptimizer

    return DDPOptimizer(wrapper.bucket_bytes_cap, backend).compile_fn


def _output_graph(reader: Any, saved: _Saved, made: fakes.Fakes) -> Any:
    """As much of an OutputGraph as it takes to call the backend, with the strict rules looking on."""
    output = OutputGraph.__new__(OutputGraph)
    output.root_tx = types.SimpleNamespace(output=output, f_code=reader.frame.f_code)
    output.tracing_context, output.compiler_fn = made.context, _compiler(reader.backend)
    output.param_name_to_source, output.source_to_user_stacks = made.sources, {}
    output.dynamo_compile_id = saved.graph.meta["dynamo_compile_id"]
    output.export, output.has_user_defined_allowed_in_graph, output.co_fields = False, True, {}
    assumptions.of(output).backend_key.texts.update(saved.key_texts)
    assumptions.of(output).scratch.tensor_lookups = saved.tensor_lookups
    return output


@contextlib.contextmanager
def _compiling(output: Any) -> Iterator[None]:
    """The state in which Dynamo compiles a frame."""
    tls, outer = symbolic_convert.tls, assumptions.tracer()
    with (
        compile_context(CompileContext(output.dynamo_compile_id)),
        utils.chromium_event_timed("dynamo", reset_event_log_on_exit=True, log_pt2_compile_event=True),
        utils.get_metrics_context(),
        torch.compiler._compile_session_context(),
        _use_lazy_graph_module(torch._dynamo.config.use_lazy_graph_module),
        torch_function_mode_stack_state_mgr,
        tracing(output.tracing_context),
    ):
        tls.current_tx = output.root_tx
        try:
            yield
        finally:
            tls.current_tx = outer
            symbolic_convert.TensorifyState.clear()


def _compiled(reader: Any, saved: _Saved) -> Any:
    try:
        with torch._C._EnableTorchFunction() if saved.overrides_apply else contextlib.nullcontext():
            return _call_backend(reader, saved)
    except Rejected:
        raise
    except Exception as error:  # if the program is at fault, a trace raises it with the user's own lines
        raise Rejected(f"its graph could not be compiled again ({first_line(error)})") from error


def _call_backend(reader: Any, saved: _Saved) -> Any:
    made = fakes.Fakes(saved.fakes, reader.frame)
    output = _output_graph(reader, saved, made)
    objects = [torch.accelerator.current_stream() if it is None else it for it in saved.objects]
    if registry := getattr(graph_bytecode_inputs, "UserObjectRegistry", None):  # from 2.16
        output.user_objects = registry()
        output.user_objects.weakrefs = list(map(weakref.ref, objects))

    def given_objects(function: Callable[..., Any], *arguments: object) -> Any:
        graph_bytecode_inputs.store_user_object_weakrefs(*objects)
        return function(*arguments)

    run = convert_frame.preserve_global_state(given_objects)  # a graph may end with gradients off, say
    with _compiling(output), graphs.recording(None):
        module = saved.graph.build(
            _make_graph_module
        )  # lazy, as Dynamo's is: that shows in AOTAutograd's key
        module.compile_subgraph_reason = None
        run(made.run, module)
        result = run(output.call_user_compiler, module, made.inputs)
    if not made.follow_from(saved.shape_guards.load()):
        raise Rejected("the backend now assumes more of its sizes")
    with torch._C.DisableTorchFunction():
        for text, name in _assumed_by(output):
            if settings.hashed(text) not in saved.assumed:
                raise Rejected(f"the backend now relies on {name}")
    assumptions.take(output)
    return result
