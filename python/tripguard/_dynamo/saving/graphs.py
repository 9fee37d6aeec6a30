"""Saves what a backend has made of a graph: AOTAutograd's own record of it.

Inductor compiles a backward graph when it first runs, as on stock, since only then is it known whether the
graph may overwrite its saved tensors. The record of such a graph is *late*: it is added to the entry's file.
"""

import contextlib
import contextvars
import copy
import dataclasses
import inspect
import pickle
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx
from torch._dynamo import decorators, eval_frame
from torch._functorch import config as aot_config
from torch._functorch._aot_autograd import aot_autograd_result as results

from tripguard._dynamo import saving
from tripguard._dynamo.hooks import closures, manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.plans import planner, training
from tripguard._dynamo.saving import binaries, cargo, extern_kernels, settings, tuning
from tripguard._dynamo.saving.errors import NotSaveable
from tripguard._dynamo.saving.pickles import Pickled, pickled
from tripguard._dynamo.saving.writing import READER, Call, Writer
from tripguard._dynamo.strict.framework import backend_key
from tripguard._objects import owners

# `aot_eager` has no cache on stock. Its backward graph costs little to compile, and overwrites nothing.
_FOR_AOT_EAGER = {
    "bundled_autograd_cache": True,  # the record holds the graphs, and not just keys to them
    "force_autograd_cache": True,
    "force_non_lazy_backward_lowering": True,
}


class NoRecord(NotSaveable):
    """The backend's result cannot be saved, though Dynamo's graph still can."""


@dataclasses.dataclass
class Recording:
    """Of one call of the backend. It holds none of the user's objects, since it may outlive the miss."""

    backend: str
    cudagraphs: tuple[bool, bool | None] = (False, None)
    """Whether CUDA graphs are asked for, and what overrides that for the backward graph."""
    late: list[str] = dataclasses.field(default_factory=list)
    """The names that the late records will have among the parts of the entry's file."""
    add_parts: Callable[[dict[str, bytes]], object] | None = None
    """Set once the entry has a file."""
    is_private: bool = False
    """PyTorch would have kept no record, so its cache must not get this one."""
    patches: contextlib.ExitStack = dataclasses.field(default_factory=contextlib.ExitStack)
    """The changes to AOTAutograd's config that last while this is the current recording."""

    def keep(self, name: str, data: bytes) -> None:
        if self.add_parts:
            self.add_parts({name: data})


_current = contextvars.ContextVar[Recording | None]("recording", default=None)


@contextlib.contextmanager
def recording(made: Recording | None) -> Iterator[None]:
    """While this is in force, AOTAutograd keeps a record of each graph, unless `made` is None."""
    if overrides := settings.replaced_kernels():
        backend_key.add(overrides)
    if made:
        backend_key.require(may_be_shared=made.backend == "inductor")
    with _as_current(made), aot_config.patch(_FOR_AOT_EAGER if made and made.backend != "inductor" else {}):
        yield


@contextlib.contextmanager
def _as_current(made: Recording | None) -> Iterator[None]:
    token = _current.set(made)
    try:
        with made.patches if made else contextlib.nullcontext():
            yield
    finally:
        _current.reset(token)


def _is_recordable(original: Any, *compiled: Any) -> bool:
    """A record only refers to Inductor's cache. If that lacks the graph, have it hold the code."""
    is_code = all(hasattr(inspect.unwrap(it), "post_compile") for it in compiled if it)  # not if it is empty
    if is_code and not original(*compiled) and (made := _current.get()):
        made.is_private = True
        made.patches.enter_context(aot_config.patch(bundled_autograd_cache=True))
    return bool(original(*compiled))


def _caching(original: Any, *args: Any, **kwargs: Any) -> None:
    if not (made := _current.get()) or not made.is_private:
        original(*args, **kwargs)


def _looking_up(_module: Any, _inputs: Any, _config: Any, extra: Any = None, *_: Any, **__: Any) -> None:
    if extra and (made := _current.get()):
        made.cudagraphs = bool(extra.cudagraphs), extra.cudagraphs_bwd_override


def _making_function(original: Any, spec: Any) -> Any:
    """AOTAutograd is about to make the `autograd.Function` of a graph that trains."""
    made, name = _current.get(), uuid.uuid4().hex
    if saving.visit and spec.compiled_bw_func and spec.fw_metadata.bw_donated_idxs:
        # PyTorch would refuse `retain_graph`, which a backward graph that it compiled later could serve.
        if made is None or made.backend == "inductor":
            spec.compiled_bw_func = training.Retainable(spec.compiled_bw_func, spec.fw_metadata)
        spec.fw_metadata = copy.copy(spec.fw_metadata)
        spec.fw_metadata.bw_donated_idxs = []
    if not saving.visit or not spec.try_save_cache_entry:
        return original(spec)
    compile_backward, save, metadata = spec.bw_compiler, spec.try_save_cache_entry, spec.fw_metadata

    could_donate = bool(metadata.bw_donated_idxs)

    def compile_late(module: Any, inputs: Any) -> Any:
        # Inductor's key omits the donated buffers, so its cache could give code that overwrites them.
        if could_donate and not metadata.bw_donated_idxs:
            module.tripguard_retains = True  # the key has each attribute of the graph
        return compile_backward(module, inputs)

    def save_late(*args: Any) -> Any:
        with _as_current(made):
            record = save(*args)
        with contextlib.suppress(NotSaveable, OSError):
            if made and made.add_parts:
                made.add_parts(_saved(record, made).as_parts(name))
        return record

    spec.bw_compiler, spec.try_save_cache_entry = compile_late, save_late
    function = original(spec)
    if made:
        function._tripguard_late = name  # AOTAutograd's wrappers copy it outwards
        made.late.append(name)
    return function


class _BackwardModule:
    """Only compiled autograd wants the backward graph itself, so it stays pickled until then."""

    def __init__(self, serialized: Any) -> None:
        self._data = pickle.dumps(serialized)

    def deserialize(self) -> Any:
        return pickle.loads(self._data).deserialize()


def _is_set_aside(value: object) -> bool:
    is_a_class = isinstance(value, type) and owners.is_users(value.__module__)  # maybe a local one
    return is_a_class or issubclass(type(value), fx.GraphModule) or binaries.is_stored_apart(value)


def _code_of(half: Any) -> Any:
    """What the backend made of the forward or the backward graph."""
    from torch._inductor.codecache import FxGraphCache

    if code := getattr(half, "result", None):
        key, guards = getattr(code, "_fx_graph_cache_key", None), getattr(code, "guards_expr", None)
    else:
        key, guards = half.fx_graph_cache_info[0], half.fx_graph_guard_expr
    # Inductor's cache has it as it was before its kernels were loaded, and only so can those be pickled.
    cached = (it[0] for it in FxGraphCache.iterate_over_candidates(True, None, key)) if key else ()
    code = next((it for it in cached if it.guards_expr == guards), None) or copy.copy(code)
    if code is None:
        raise NoRecord("Inductor's cache no longer has it")
    if hasattr(code, "source_code"):
        code.prepare_for_serialization()
        vars(code).update(dict.fromkeys(cargo.LOGGED, ""))
    return code


def _bundled(record: Any) -> Any:
    """A record that needs no other cache. Its guards are left out, being among the entry's shape guards."""
    fields = {name: None if name.endswith("_str") else it for name, it in vars(record).items()}
    fields |= {
        "compiled_fw": results.BundledCompiledForward(_code_of(record.compiled_fw)),
        "guards_expr": None,
    }
    # Only a compile reads the inputs' sources, and they spell out keys, which may be secrets.
    fields["sanitized_aot_config"] = without_sources = copy.copy(record.sanitized_aot_config)
    vars(without_sources)["aot_autograd_arg_pos_to_source"] = None
    if half := record.compiled_bw:
        counts = half.backward_state_indices, half.num_symints_saved_for_bw_
        fields["compiled_bw"] = results.BundledCompiledBackward(_code_of(half), *counts)
        fields["serialized_bw_module"] = _BackwardModule(record.serialized_bw_module)
    return results.BundledAOTAutogradResult(**fields)


def _inductors(record: Any) -> list[Any]:
    halves = (it.result for it in (record.compiled_fw, record.compiled_bw) if it)
    return [it for it in halves if hasattr(it, "source_code")]


def _saved(record: Any, made: Recording) -> Pickled:
    try:
        record = _bundled(record)
        generated = "\n".join(it.source_code for it in _inductors(record))
        beside = made.cudagraphs, binaries.used_by(generated), tuning.collect(generated, made.keep)
        return pickled((record, *beside, extern_kernels.used_by(generated)), _is_set_aside)
    except Exception as error:  # as when AOTAutograd has kept no record
        raise NoRecord(f"its compiled graph cannot be saved ({error!s:.200})") from error


def _runtime_function(reader: Any, backend: str, saved: Pickled) -> Any:
    from torch._inductor import config
    from torch._inductor.cudagraph_utils import BoxedDeviceIndex
    from torch._inductor.utils import BoxedBool

    record, (cudagraphs, override), built, tuned, externs = saved.load()
    for code in _inductors(record):
        tuning.restore(code, tuned, reader.parts)
        extern_kernels.lighten(code, externs)
    if override is not None and (half := record.compiled_bw):
        # Before 2.16, PyTorch would give the backward graph the forward's setting.
        finish, own = half.post_compile, {"cudagraphs": BoxedBool(override)}
        half.post_compile = lambda code, given: finish(code, given | own)
    options = {"cudagraphs": BoxedBool(cudagraphs), "boxed_forward_device_index": BoxedDeviceIndex(None)}
    patched = config.patch(getattr(reader.backend, "config", {}))
    with _as_current(Recording(backend)), patched, binaries.offering(built):
        return record.wrap_post_compile([], record.sanitized_aot_config, options)


def _late_function(reader: Any, name: str) -> Any:
    return _runtime_function(reader, "inductor", Pickled.of_parts(reader.parts, name))


def _disabled(function: Any) -> Any:
    return decorators.disable(function, reason="do not trace Dynamo-compiled graph")


def wrappers(writer: Writer, value: Any) -> Call | None:
    if id(value) in writer.locations.by_address:
        return None
    if closures.runs(value, manifest.DISABLE_WRAPPER):
        return Call(_disabled, closures.variables(value)["fn"])
    if type(value) is eval_frame.OptimizedModule and type(value.dynamo_ctx) is eval_frame.DisableContext:
        return Call(_disabled, value._orig_mod)  # under DDP, the backend gives a module
    return None


def special(made: Recording | None, writer: Writer, value: Any) -> Call | None:
    if made is None or not planner.is_aot_forward(value):
        return wrappers(writer, value)
    if name := vars(value).get("_tripguard_late"):
        function = Call(_late_function, READER, name)
    else:
        saved = _saved(value.serialize and value.serialize(), made)
        function = Call(_runtime_function, READER, made.backend, saved)
    variable = "runtime_fn" if "runtime_fn" in value.__code__.co_freevars else "compiled_fn"
    return writer.function(value, **{variable: function})


def install(patches: Patches) -> None:
    patches.before(manifest.BACKEND_KEY, _looking_up)
    patches.around(manifest.TRAINING_FUNCTION_MADE, _making_function)
    patches.around(manifest.RECORD_CONSIDERED, _is_recordable)
    patches.around(manifest.RECORD_CACHED, _caching)
    binaries.install(patches)
    tuning.install(patches)
