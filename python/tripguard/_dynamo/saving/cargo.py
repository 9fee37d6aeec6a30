"""For an entry whose load calls the backend: carries what PyTorch's own caches have of its graph.

Loading puts those records back, with their kernels. PyTorch's keys and checks then decide whether they fit,
as they would on the machine that has made them.
"""

import contextlib
import contextvars
import dataclasses
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch._functorch import config as aot_config

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.saving import binaries, frozen, pickles, ranks, tuning
from tripguard._dynamo.saving.archives import Blob
from tripguard._dynamo.saving.errors import NotSaveable

_PREFIX = "record "
# Fields of Inductor's result that are saved blank. Only logs read them, and one lists environment variables.
LOGGED = ("runnable_graph_str", "inductor_post_grad_graph_str")


@dataclasses.dataclass
class Cargo:
    """Of one compile or load. It holds none of the user's objects, since it may outlive the miss."""

    compiles_backward: bool = False
    """Whether a backward graph is compiled with the forward, because other processes need both now."""
    offered: Mapping[str, bytes] = dataclasses.field(default_factory=dict)
    """The parts of the entry that is being loaded."""
    tracer: int | None = None
    """The rank that has compiled the graph, if that could make a difference."""
    records: list[tuple[str, str, bytes]] = dataclasses.field(default_factory=list)
    """The kind, the key and the content of each that PyTorch has written or used."""
    add_parts: Callable[[Mapping[str, bytes]], object] | None = None
    """Set once the entry has a file, if it is to get the records that come later."""

    def keep(self, name: str, data: bytes) -> None:
        if self.add_parts:
            self.add_parts({name: data})

    def take(self) -> dict[str, bytes]:
        """The records so far, as parts of an entry."""
        parts: dict[str, bytes] = {}
        records, self.records = self.records, []
        for kind, key, content in records:
            name = f"{_PREFIX}{kind} {key} {Blob(content).name[:16]}"
            if kind == "aot_autograd":
                parts[name] = Blob(content)
                continue
            with contextlib.suppress(NotSaveable):
                code = pickle.loads(content)
                vars(code).update(dict.fromkeys(LOGGED, ""), _fx_graph_cache_debug_lines=[])
                beside = binaries.used_by(code.source_code), tuning.collect(code.source_code, self.keep)
                parts |= pickles.pickled((code, *beside), binaries.is_stored_apart).as_parts(name)
        return parts

    def constants(self) -> list[object] | None:
        """The tensors that Inductor has compiled in. None if it has kept no record to tell them by."""
        codes = [pickle.loads(content) for kind, _, content in self.records if kind == "inductor"]
        return [it for code in codes for it in code.constants.values()] if codes else None

    def add_new_records(self) -> None:
        """Those that came with the entry are left out."""
        known = {it.rpartition(" ")[0] for it in self.offered}
        self.records = [it for it in self.records if f"{_PREFIX}{it[0]} {it[1]}" not in known]
        if self.add_parts and (parts := self.take()):
            with contextlib.suppress(OSError):
                self.add_parts(parts)
        self.records = []

    def unload(self) -> binaries.Built:
        from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
        from torch._inductor.codecache import FxGraphCache, write_atomic

        built: binaries.Built = {}
        for name in (it for it in self.offered if it.startswith(_PREFIX)):
            _, kind, key, file = name.split()
            if kind == "aot_autograd":
                cache, content = AOTAutogradCache, self.offered[name]
            else:
                code, kernels, tuned = pickles.Pickled.of_parts(self.offered, name).load()
                tuning.restore(code, tuned, self.offered)
                cache, content = FxGraphCache, pickle.dumps(code)
                built |= kernels
            write_atomic(os.path.join(cache._get_tmp_dir_for_key(key), file), content, make_dirs=True)
        return built


current = contextvars.ContextVar[Cargo | None]("cargo", default=None)


@contextlib.contextmanager
def carrying(cargo: Cargo | None) -> Iterator[None]:
    token = current.set(cargo)
    try:
        yield
    finally:
        current.reset(token)


@contextlib.contextmanager
def calling_the_backend(cargo: Cargo) -> Iterator[None]:
    at_once = {"force_non_lazy_backward_lowering": True} if cargo.compiles_backward else {}
    with (
        carrying(cargo),
        binaries.offering(cargo.unload()),
        aot_config.patch(at_once),
        ranks.tagged(cargo.tracer),
    ):
        yield


def _recorded(recorder: Any, content: Any) -> None:
    if (cargo := current.get()) and recorder.artifact_type in ("inductor", "aot_autograd"):
        cargo.records.append((recorder.artifact_type, recorder.key, content))


def _making_function(spec: Any) -> None:
    """A backward graph that is compiled when it first runs still belongs to this entry."""
    if (cargo := current.get()) is None or spec.compiled_bw_func:
        return
    compile_backward, save, function = spec.bw_compiler, spec.try_save_cache_entry, frozen.function()

    def compile_late(*args: Any) -> Any:
        with carrying(cargo), frozen.loading(function), binaries.offering(cargo.unload()):
            compiled = compile_backward(*args)
        if not save:
            cargo.add_new_records()
        return compiled

    def save_late(*args: Any) -> Any:
        with carrying(cargo):
            record = save(*args)
        cargo.add_new_records()
        return record

    spec.bw_compiler, spec.try_save_cache_entry = compile_late, save and save_late


def install(patches: Patches) -> None:
    patches.before(manifest.ARTIFACT_RECORDED, _recorded)
    patches.before(manifest.TRAINING_FUNCTION_MADE, _making_function)
