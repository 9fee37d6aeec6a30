"""What a compile relied on that holds for as long as its process lives, and so has no guard."""

import contextlib
import contextvars
import dataclasses
import operator
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo import exc
from torch._dynamo.utils import counters
from torch._guards import TracingContext
from torch.utils import _pytree as pytree

from tripguard import _core
from tripguard._dynamo import assumptions
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches, first_line
from tripguard._dynamo.operators import nodes_in
from tripguard._dynamo.runtime import feeding
from tripguard._dynamo.saving import (
    backend_calls,
    cargo,
    constant_results,
    extern_kernels,
    folded,
    frozen,
    graphs,
    late_imports,
    ranks,
    verification,
)
from tripguard._dynamo.saving.errors import NotSaveable
from tripguard._dynamo.untraced.frames import Recorder

_CALLED = (type, types.FunctionType, types.BuiltinFunctionType, types.MethodType)
_KEEP_AN_ADDRESS = (
    *(operator.eq, operator.ne, operator.is_, operator.is_not, operator.contains, isinstance, len),
    *(operator.getitem, operator.setitem, operator.delitem, set, frozenset, tuple, list, dict, iter),
    KeyError,
)
_COMPUTES_WITH_AN_ADDRESS = "it computes with an id() or a hash(), which differs in each process"


@dataclasses.dataclass
class Observations:
    """What was observed during one miss. It holds the user's objects, so it must not outlive the miss."""

    backend: str
    salt: bytes
    dump_attempt: Callable[["Observations", Any], dict[str, bytes]]
    """Pickles the entry that has the guards of a failed attempt."""
    globals_before: set[str]
    obstacles: list[NotSaveable]
    constant_calls: constant_results.Calls
    began: int = dataclasses.field(default_factory=time.time_ns)
    failed_attempts: list[dict[str, bytes]] = dataclasses.field(default_factory=list)
    last_attempt: dict[str, bytes] | None = None
    """The one after which Dynamo has given up."""
    failure: str | None = None
    """The kind of graph break at which the last attempt has ended."""
    graph: verification.Outline = dataclasses.field(default_factory=list)
    ran: Recorder = dataclasses.field(default_factory=Recorder)
    """Watches the user's code that Dynamo runs, and does not trace."""
    wrapped: dict[int, Any] = dataclasses.field(default_factory=dict)
    """The objects that Dynamo has taken as values, by address."""
    called: list[Any] = dataclasses.field(default_factory=list)
    """The sources of the functions and classes among those, in this attempt."""
    assumed: assumptions.Assumptions = dataclasses.field(default_factory=assumptions.Assumptions)
    addresses: set[int] = dataclasses.field(default_factory=set)
    """What `id()` and `hash()` have given. Loading replaces the id of each object that it finds."""
    inlined: dict[int, types.FunctionType] = dataclasses.field(default_factory=dict)
    """The functions that Dynamo inlined, even in attempts that ended at a graph break and left no guard."""
    resumes: dict[str, tuple[types.CodeType, dict[str, Any]]] = dataclasses.field(default_factory=dict)
    """The code and globals of each resume function, by its name."""
    generated: set[str] = dataclasses.field(default_factory=set)
    """The names of the globals that Dynamo has added."""
    guarded: set[str] = dataclasses.field(default_factory=set)
    """The names of the sources that have guards of stock's."""
    order: feeding.Order | None = None
    call: backend_calls.BackendCall | None = None
    reads: ranks.Reads = dataclasses.field(default_factory=ranks.Reads)
    carried: cargo.Cargo = dataclasses.field(default_factory=cargo.Cargo)
    is_awaited: Callable[[], bool] = bool
    """Whether other processes need this entry as soon as it is compiled."""
    is_frozen: bool = False
    may_look: Callable[[], bool] = bool
    """Whether a frozen job may let Dynamo trace the frame, as long as it compiles nothing."""
    was_traced: bool = False
    was_halted: bool = False
    """Whether Dynamo has begun a trace that is forbidden."""
    probes: dict[bytes, list[Any]] = dataclasses.field(default_factory=dict)
    """For the index, by the pickle of the guards that each is made from."""
    outer: "Observations | None" = None

    def __enter__(self) -> None:
        self.outer = _current.get()
        _current.set(self)
        ranks.current.set(self.reads)

    def __exit__(self, *_: object) -> None:
        _current.set(self.outer)
        ranks.current.set(self.outer.reads if self.outer else None)


_current = contextvars.ContextVar[Observations | None]("observations", default=None)
current = _current.get


def _wrapped(builder: Any, value: object) -> None:
    if seen := _current.get():
        seen.wrapped[id(value)] = value
        if issubclass(type(value), _CALLED):
            seen.called.append(builder.source)


def _inlined(variable: Any, *_: Any, **__: Any) -> None:
    if (seen := _current.get()) and type(variable.fn) is types.FunctionType:
        seen.inlined[id(variable.fn)] = variable.fn


def _builtin_called(result: Any, builtin: Any, tx: Any, args: Any, _kwargs: Any) -> None:
    """Note what `id` and `hash` give. Such a number may be a key or be compared, but not be computed with."""
    if (seen := _current.get()) is None:
        return
    if builtin.fn is id or builtin.fn is hash:
        if builtin.fn is id or args[0].python_type() not in (int, bool):
            seen.addresses.add(result.as_python_constant())
    elif builtin.fn not in _KEEP_AN_ADDRESS:
        _computed_with(tx, args)


def _computed_with(_tx: Any, args: Any, _kwargs: Any = None) -> None:
    if (seen := _current.get()) and seen.addresses:
        values = (vars(it).get("value") for arg in args for it in (arg, *_items(arg)))
        if any(type(it) is int and it in seen.addresses for it in values):
            seen.obstacles.append(
                NotSaveable(_COMPUTES_WITH_AN_ADDRESS, stack=TracingContext.extract_stack())
            )


def _items(variable: Any) -> list[Any]:
    return items if type(items := vars(variable).get("items")) is list else []


def _has_an_address(module: Any, addresses: set[int]) -> bool:
    inputs = [(node.args, node.kwargs) for node in nodes_in(module)]
    return any(type(it) is int and it in addresses for it in pytree.tree_leaves(inputs))


def _constant_result(original: Any, *args: Any) -> Any:
    return seen.constant_calls.on_tracing(original, *args) if (seen := _current.get()) else original(*args)


def _resume_installed(_output: Any, name: str, code: types.CodeType, f_globals: dict[str, Any]) -> None:
    if seen := _current.get():
        seen.resumes[name] = code, f_globals


@contextlib.contextmanager
def _among_ranks(seen: Observations, call: backend_calls.BackendCall, module: Any) -> Iterator[None]:
    def hits() -> int:
        return int(
            counters["aot_autograd"]["autograd_cache_hit"]
            + counters["inductor"]["fxgraph_cache_hit"] * seen.reads.group
        )

    ranks.note(seen.reads, [*(it.target for it in nodes_in(module)), *seen.wrapped.values()], ())
    if ranks.are_many() and (seen.reads.group or not call.is_vouched_for):
        seen.carried.tracer = ranks.own()
    earlier_hits, collectives = hits(), ranks.collectives_so_far()
    if ranks.may_change_device():
        arguments = pytree.tree_leaves([(it.args, it.kwargs) for it in nodes_in(module)])
        held = (it for part in module.modules() for it in (*vars(part).values(), *part._buffers.values()))
        seen.reads.device = ranks.names_a_gpu([*arguments, *held])
    yield
    if ranks.may_change_device() and seen.backend != "eager":
        constants = seen.carried.constants()
        seen.reads.device |= call.is_vouched_for if constants is None else ranks.names_a_gpu(constants)
    if ranks.collectives_so_far() != collectives:  # a rank that loaded the entry would not take part
        seen.obstacles.append(NotSaveable("the ranks compile in step", "Turn off compiler collectives"))
    if seen.carried.tracer is not None:
        # After a hit, nobody has seen what the backend read. And a pickled mesh keeps its maker's place.
        seen.reads.rank |= hits() != earlier_hits or any(ranks.is_in(it) for *_, it in seen.carried.records)


def _calling_backend(original: Any, output: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    seen = _current.get()
    if seen and seen.is_frozen:
        seen.was_halted = True
        frozen.halt()
    if seen and seen.addresses and _has_an_address(module, seen.addresses):
        seen.obstacles.append(NotSaveable(_COMPUTES_WITH_AN_ADDRESS))
    if seen is None and (carried := cargo.current.get()):  # an entry is being loaded
        with cargo.calling_the_backend(carried):
            return original(output, module, *args, **kwargs)
    if seen is None or seen.obstacles:
        with ranks.tagged(ranks.own() if seen and ranks.are_many() else None):
            return original(output, module, *args, **kwargs)
    seen.graph = verification.outline(module, seen.salt)
    seen.call = backend_calls.BackendCall(seen.backend, output, module, *args, **kwargs)
    seen.carried = cargo.Cargo(seen.backend == "inductor" and seen.is_awaited())
    try:
        with _among_ranks(seen, seen.call, module), cargo.calling_the_backend(seen.carried):
            return seen.call.run(lambda: original(output, module, *args, **kwargs))
    except exc.BackendCompilerFailed as error:
        if not seen.carried.compiles_backward and (seen.backend != "aot_eager" or not seen.call.recording):
            raise
        # Stock compiles less, and later, and may never meet this. The backend has used up the graph.
        reason = f"the backend failed to compile its backward graph ({first_line(error)})"
        seen.obstacles.append(NotSaveable(reason, "Call it under torch.no_grad() if it needs no gradients"))
        raise exc.RestartAnalysis(restart_reason="Tripguard compiles it as stock would") from error


def _building_guards(_owner: Any, _code: Any, output: Any, *_: Any, **__: Any) -> None:
    if (seen := _current.get()) is None or not _core.is_serving_miss():
        return
    seen.generated = {*output.installed_globals, *output.import_sources}
    seen.order = feeding.order_of(output)
    seen.assumed = assumptions.of(output)
    seen.guarded = {it.name for it in output.guards}
    if output.shape_env.specializations:
        reason = "it compiles further graphs for sizes that are marked as special"
        seen.obstacles.append(NotSaveable(reason, "Leave out specialize_on"))


def install(patches: Patches) -> None:
    patches.before(manifest.VALUE_WRAPPED, _wrapped)
    patches.before(manifest.FUNCTION_INLINED, _inlined)
    patches.after(manifest.BUILTIN_CALL, _builtin_called)
    patches.before(manifest.ORDERINGS, _computed_with)
    patches.around(manifest.CONSTANT_RESULT, _constant_result)
    patches.before(manifest.RESUME_INSTALLED, _resume_installed)
    patches.around(manifest.BACKEND_CALLED, _calling_backend)
    patches.before(manifest.GUARDS_BUILT, _building_guards)
    folded.install(patches)
    for part in (graphs, cargo, ranks, frozen, extern_kernels, late_imports):
        part.install(patches)
