"""Saves what a backend has made of a graph: AOTAutograd's own record of it."""

import contextlib
import copy
import io
import os
import pickle
from collections.abc import Iterator
from typing import Any

from torch import fx
from torch._dynamo import decorators, eval_frame
from torch._functorch import config as aot_config

from tripguard._dynamo.hooks import closures, manifest
from tripguard._dynamo.plans import planner
from tripguard._dynamo.saving.errors import NotSaveable
from tripguard._dynamo.saving.writing import READER, Call, Writer
from tripguard._dynamo.strict.framework import backend_key
from tripguard._objects import owners

_FOR_SAVING = {
    "bundled_autograd_cache": True,  # the record holds the generated code, and not just a key to it
    "force_autograd_cache": True,  # for `aot_eager` too
    "force_non_lazy_backward_lowering": True,  # the entry is saved whole, at once
    "donated_buffer": False,  # or a backward that is compiled so early could not keep its graph
}
# Fields of Inductor's result that are saved blank. Only logs read them, and one lists environment variables.
_LOGGED = ("runnable_graph_str", "inductor_post_grad_graph_str")


@contextlib.contextmanager
def recording(backend: str) -> Iterator[None]:
    """While this is in force, AOTAutograd keeps a record of each graph that it compiles."""
    backend_key.require(may_be_shared=backend == "inductor")  # stock caches nothing for other backends
    with aot_config.patch(_FOR_SAVING):
        yield


def wrapper_made(_wrapper: Any, _compiled_fn: Any, *, runtime_metadata: Any, **_: Any) -> None:
    """Record that no buffer is donated. If that is left unset, AOTAutograd refuses `retain_graph` anyway."""
    if runtime_metadata.bw_donated_idxs is None:
        runtime_metadata.bw_donated_idxs = []


class _RecordPickler(pickle.Pickler):
    """Pickles AOTAutograd's record, and leaves graphs and the user's classes (maybe local) to `Writer`."""

    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self.set_aside: list[object] = []

    def persistent_id(self, value: object) -> int | None:
        is_a_class = isinstance(value, type) and owners.is_users(value.__module__)
        if not is_a_class and not issubclass(type(value), fx.GraphModule):
            return None
        self.set_aside.append(value)
        return len(self.set_aside) - 1


class _RecordUnpickler(pickle.Unpickler):
    set_aside: list[object]

    def persistent_load(self, index: int) -> object:
        return self.set_aside[index]


def _saved_record(forward: Any) -> Call:
    record = copy.copy(forward.serialize and forward.serialize())
    if record is None:
        raise NotSaveable("AOTAutograd kept no record of its graph")
    fields = vars(record)
    fields.update({name: "" for name, text in fields.items() if name.endswith("_str") and text})
    for name in ("compiled_fw", "compiled_bw"):
        if half := copy.copy(fields[name]):
            half.result, half.example_inputs = copy.copy(half.result), None
            if hasattr(half.result, "source_code"):  # Inductor's
                half.result.prepare_for_serialization()
                vars(half.result).update(dict.fromkeys(_LOGGED, ""))
            fields[name] = half
    record.guards_expr = None  # they are among the entry's shape guards
    try:
        (pickler := _RecordPickler(stream := io.BytesIO())).dump(record)
    except Exception as error:
        raise NotSaveable(f"its compiled graph cannot be pickled ({error!s:.200})") from error
    return Call(_runtime_function, READER, stream.getvalue(), pickler.set_aside)


def _if_built(record: Any) -> dict[str, bool]:
    """Config that stops Inductor from preprocessing its C++ headers, if it has nothing left to build."""
    from torch._inductor.codecache import get_path

    halves = [it.result for it in (record.compiled_fw, record.compiled_bw) if it]
    is_built = all(
        hasattr(it, "source_code") and os.path.exists(get_path(it.cache_key, "py")[2]) for it in halves
    )
    return {"cpp_cache_precompile_headers": False} if is_built else {}


def _runtime_function(reader: Any, data: bytes, set_aside: list[object]) -> Any:
    from torch._inductor import config
    from torch._inductor.cudagraph_utils import BoxedDeviceIndex
    from torch._inductor.utils import BoxedBool

    unpickler = _RecordUnpickler(io.BytesIO(data))
    unpickler.set_aside = set_aside
    record = unpickler.load()
    with config.patch({**getattr(reader.backend, "config", {}), **_if_built(record)}):
        options = {
            "cudagraphs": BoxedBool(config.triton.cudagraphs),
            "boxed_forward_device_index": BoxedDeviceIndex(None),
        }
        return record.wrap_post_compile([], record.sanitized_aot_config, options)


def _disabled(function: Any) -> Any:
    return decorators.disable(function, reason="do not trace Dynamo-compiled graph")


def special(writer: Writer, value: Any) -> Call | None:
    if id(value) in writer.locations.by_address:
        return None
    if closures.runs(value, manifest.DISABLE_WRAPPER):
        return Call(_disabled, closures.variables(value)["fn"])
    if type(value) is eval_frame.OptimizedModule and type(value.dynamo_ctx) is eval_frame.DisableContext:
        return Call(_disabled, value._orig_mod)  # under DDP, the backend gives a module
    if planner.is_aot_forward(value):
        variable = "runtime_fn" if "runtime_fn" in value.__code__.co_freevars else "compiled_fn"
        return writer.function(value, **{variable: _saved_record(value)})
    return None
