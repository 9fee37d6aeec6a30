"""One miss's visit to the cache on disk: it loads an entry that fits, or saves the one that Dynamo makes."""

import dataclasses
import functools
import json
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo import cache_size, compiled_autograd, config, convert_frame, distributed, trace_rules
from torch._functorch import config as aot_config

from tripguard._dynamo.hooks.patches import Patches, failed_features, first_line
from tripguard._dynamo.lowering.draft import Note
from tripguard._dynamo.runtime.entries import current_region, managed_entry, region_of
from tripguard._dynamo.saving import bytecode, entries, events, folder, observations, optimizers, settings
from tripguard._dynamo.saving.errors import NotSaveable, Rejected
from tripguard._dynamo.saving.events import Event
from tripguard._dynamo.saving.observations import Observations
from tripguard._dynamo.saving.reading import Reader
from tripguard._dynamo.strict import waivers
from tripguard._dynamo.strict.framework.assembly import written_code
from tripguard._dynamo.variants import budget
from tripguard._engine.builder import Built, Failure
from tripguard._objects.fingerprints import digest
from tripguard._stats import tally
from tripguard._warnings import warn_once

_MOST_REASONS = 5


class Wording(Protocol):
    """What the cache needs from the reports, which know the user's own names for things."""

    def is_auditing(self) -> bool:
        """Whether an audit is running. It needs the trace of each entry, so nothing is loaded or saved."""

    def speller(self, frame: Any, built: Built[Note]) -> Callable[[int], str]:
        """A function that gives the source at a position of the tree, in the user's names."""

    def differences(self, frame: Any, built: Built[Note], failures: list[Failure]) -> list[str]:
        """Describe each failing guard in one line."""


@dataclasses.dataclass
class DiskCache:
    folder: folder.Folder
    wording: Wording
    resumes_directly: bool
    met: set[Path] = dataclasses.field(default_factory=set)
    """The files that this process has written, loaded or counted as rejected."""

    def visit(
        self, frame: Any, frame_state: dict[str, Any], callback: Any, backend: object
    ) -> "Visit | None":
        """Start a visit for a miss. None for a frame that Dynamo will not compile."""
        is_passed_over = config.disable or torch._C._len_torch_dispatch_stack() > 0
        if is_passed_over or trace_rules.check(frame.f_code, frame=frame):
            return None
        return Visit(self, frame, frame_state, callback, backend)


def _converter(callback: Any) -> Any:
    """Dynamo's `ConvertFrameAssert`, which has the settings of one `torch.compile`."""
    return getattr(callback._torchdynamo_orig_backend, "_inner_convert", callback._torchdynamo_orig_backend)


def _obstacle(code: Any, callback: Any, wording: Wording) -> str | None:
    """Why this compile can neither be saved nor be replaced by a saved one."""
    converter, hooks = _converter(callback), callback.hooks
    obstacles = {
        "PyTorch's caches are disabled": torch.compiler.config.force_disable_caches,
        "the job is being audited": wording.is_auditing(),
        "tripguard.relax() is in force": any(it.may_cover(code) for it in waivers.in_force()),
        "a filter drops some of its guards": hooks.guard_filter_fn,
        "a hook wants to see its guards or bytecode": hooks.guard_export_fn or convert_frame._bytecode_hooks,
        "PyTorch is saving or exporting it": converter._package or converter._export,
        "it is a graph of compiled autograd": compiled_autograd.in_compiled_autograd_region,
        "the ranks compile in step": distributed.get_compile_pg()
        or getattr(aot_config, "_sync_cache_decision_cross_ranks", False),
        "Tripguard has failed on some code": failed_features,
    }
    return next((text for text, applies in obstacles.items() if applies), None)


class Visit:
    """Loads or saves the entry for one miss. It holds the frame, so it must not outlive the miss."""

    def __init__(
        self, cache: DiskCache, frame: Any, frame_state: dict[str, Any], callback: Any, backend: object
    ) -> None:
        self._cache, self._frame, self._frame_state, self._backend = cache, frame, frame_state, backend
        self._began = time.perf_counter()
        code = written_code(frame.f_code)
        self._name = f"{frame.f_globals.get('__name__')}:{code.co_qualname}"
        self._resumes_at = None if code is frame.f_code else frame.f_code.co_firstlineno
        self._function = digest(self._name, code is frame.f_code)
        self._globals_before = set(frame.f_globals)
        self._seen = Observations("")
        self._rejected: dict[Path, tuple[str, ...]] = {}
        self._limit = getattr(_converter(callback), "_recompile_limit", None) or config.recompile_limit
        try:
            if obstacle := _obstacle(code, callback, cache.wording):
                raise NotSaveable(obstacle)
            self._settings = settings.of_compile(callback, backend)
            self._settings["the function's code"] = f"#{bytecode.fingerprint(frame.f_code)}"
            self._key = digest(self._settings)
            self._seen.backend = self._settings["the backend"]
        except Exception as error:
            self._seen.obstacles.append(_reason(error))

    # Loading.

    def load(self, variant: budget.Attempt | None) -> Any:
        """Load an entry that fits, and return Dynamo's answer to the miss. None if it must be compiled."""
        if self._seen.obstacles or (variant is None and self._is_at_the_limit()):
            return None
        try:
            files = [it.path for it in self._cache.folder.entries_of(self._function)]
        except OSError as error:
            self._warn_of(self._cache.folder.path, error)
            return None
        # Try entries in the order of their compiles: one for fixed sizes comes first, and runs faster.
        alike = sorted(
            (it for it in files if it.name.startswith(self._key[:16])), key=lambda it: it.name[:20]
        )
        if alike:
            optimizers.fill_in_state(self._frame)
        rejected: dict[Path, tuple[str, ...]] = {}
        for path in alike:
            try:
                if outcome := self._load(path, variant):
                    return outcome
            except Rejected as error:
                rejected[path] = error.args
        if files and not alike:
            rejected[files[0]] = self._other_settings(files[0])
        self._rejected = {path: it for path, it in rejected.items() if path not in self._cache.met and it}
        return None

    def _is_at_the_limit(self) -> bool:
        """Whether the function is at a recompile limit. Loading then leaves the miss to Dynamo."""
        listed = frame_hooks._debug_get_cache_entry_list(self._frame.f_code)
        variants = getattr(self._frame_state.get("_tripguard"), "compile_ids", ())
        originals = [it for it in listed if it.compile_id not in variants]
        here = (it for it in originals if region_of(it) == current_region())
        alike = sum(cache_size._has_same_id_matched_objs(self._frame, it) for it in here)
        so_far = convert_frame.FRAME_COMPILE_COUNTER.get(self._frame_state.get("_id"), 0) - len(variants)
        return bool(alike >= self._limit or so_far >= config.accumulated_recompile_limit)

    def _load(self, path: Path, variant: budget.Attempt | None) -> Any:
        reader = Reader(self._frame, self._backend)
        asked = time.perf_counter()
        try:
            with convert_frame.compile_lock:
                self._began += time.perf_counter() - asked  # that was another thread's compile
                return self._load_with(reader, path, variant)
        except FileNotFoundError:  # another process has made room
            return None
        except Rejected:
            raise
        except Exception as error:
            self._warn_of(path, error)
            if isinstance(error, folder.DamagedError):
                folder.remove(path)
                self._cache.met.discard(path)
            raise Rejected(f"its file could not be loaded: {first_line(error)}") from error
        finally:
            reader.undo()

    def _load_with(self, reader: Reader, path: Path, variant: budget.Attempt | None) -> Any:
        manifest, parts = folder.read(path)
        if (manifest.get("key"), manifest.get("function")) != (self._key, self._name):
            raise folder.DamagedError("it holds the entry of other code")
        # A variant that breaks the graph needs conditions, which only a trace can give it.
        if variant and not manifest["ends_the_call"]:
            return None
        tree, built = self._check(reader, parts, explains=path not in self._cache.met)
        guarded, managed, owner = entries.load_code(reader, parts, tree, built, self._frame_state)
        managed.backend, managed.ends_the_call = self._backend, manifest["ends_the_call"]
        outcome = convert_frame.wrap_guarded_code(guarded)
        if variant:
            managed.is_original, managed.invalidate = False, owner.invalidate
            budget.adopt(variant, outcome)
        else:
            self._frame_state.setdefault("_tripguard_shapes", []).append(parts["shapes"])
        folder.mark_used(path)
        self._cache.met.add(path)
        tally.loaded_entries += 1
        self._report(Event("loaded", (), time.perf_counter() - self._began, guarded.guard_manager))
        return outcome

    def _check(self, reader: Reader, parts: entries.Parts, explains: bool) -> tuple[Any, Built[Note]]:
        try:
            tree, built = entries.load_guards(reader, parts)
        except NotSaveable as error:
            raise Rejected(*error.args) from error
        if built.failures(self._frame.f_locals, exhaustive=False):
            failures = built.failures(self._frame.f_locals) if explains else []
            raise Rejected(*self._cache.wording.differences(self._frame, built, failures[:_MOST_REASONS]))
        return tree, built

    def _other_settings(self, path: Path) -> tuple[str, ...]:
        if path in self._cache.met:
            return ()
        try:
            saved = json.loads(zlib.decompress(folder.read(path).parts["settings"]))
            return tuple(settings.differences(saved, self._settings))
        except Exception:  # it was not going to be used
            return ("it was saved by another version of Tripguard",)

    def _warn_of(self, path: Path, error: BaseException) -> None:
        warn_once(
            f"Tripguard cannot load {path}, so it compiles the function again: {first_line(error)}.",
            cause="an entry that cannot be loaded",
        )

    # Saving.

    def begin_compile(self) -> None:
        for part in self._frame_state.pop("_tripguard_shapes", ()):
            entries.recall_shapes(self._frame.f_code, part)
        self._seen.__enter__()

    def end_compile(self, outcome: Any) -> None:
        self._seen.__exit__()
        if not (guarded := outcome and outcome.guarded_code):
            return  # a frame that gets no entry has lost nothing by finding none
        self._began = time.perf_counter()
        if self._rejected:
            self._cache.met.update(self._rejected)
            tally.rejected_entries += len(self._rejected)
            self._report(Event("rejected", min(self._rejected.values(), key=len)[:_MOST_REASONS]))
        try:
            self._save(guarded)
        except Exception as error:
            if isinstance(error, OSError):
                warn_once(
                    f"Tripguard cannot save to {self._cache.folder.path}, so the next run will compile this "
                    f"code again: {error}.",
                    cause="an entry that cannot be written",
                )
            tally.unsaveable_entries += 1
            self._report(Event("unsaveable", (_reason(error),), time.perf_counter() - self._began))
        else:
            tally.saved_entries += 1
            self._report(Event("saved", (), time.perf_counter() - self._began))

    def _save(self, guarded: Any) -> None:
        frame, seen, cache = self._frame, self._seen, self._cache
        for obstacle in (*seen.obstacles, *seen.assumed.obstacles_to_saving()):
            raise NotSaveable(obstacle)
        if (managed := managed_entry(guarded.guard_manager)) is None:
            raise NotSaveable("it is left on PyTorch's own guards")
        if not managed.is_original and not managed.ends_the_call:
            raise NotSaveable("it serves only while a change lasts that breaks the graph")
        new_globals = frame.f_globals.keys() - self._globals_before
        seen.generated |= new_globals & bytecode.globals_loaded(guarded.code)
        spell = cache.wording.speller(frame, managed.built)
        dump = functools.partial(entries.dump, frame, guarded, managed, seen, spell, cache.resumes_directly)
        parts = seen.call.dumped(dump) if seen.call else dump()
        self._try_out(parts)
        parts["settings"] = zlib.compress(json.dumps(self._settings).encode(), 1)
        manifest = {
            "function": self._name,
            "resumes_at": self._resumes_at,
            "backend": seen.backend,
            "torch": str(torch.__version__),
            "key": self._key,
            "ends_the_call": managed.ends_the_call,
        }
        identity = digest(parts["guards"], parts["requirements"])
        path = cache.folder.path_for(self._function, self._key, guarded.compile_id.frame_compile_id, identity)
        cache.folder.write(path, folder.Archive(manifest, parts))
        cache.met.add(path)
        if seen.call and seen.call.recording:
            seen.call.recording.add_part = functools.partial(cache.folder.add_part, path)

    def _try_out(self, parts: entries.Parts) -> None:
        """Check the saved guards on this call: an entry that this process rejects is no use to the next."""
        reader = Reader(self._frame, self._backend)
        try:
            self._check(reader, parts, explains=True)
        except Rejected as error:
            raise NotSaveable(f"its saved guards would not hold ({'; '.join(error.args)})") from error
        finally:
            reader.undo()

    def _report(self, event: Event) -> None:
        for listener in events.listeners:
            listener(self._frame, event)


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, NotSaveable | OSError) else f"saving it raised {first_line(error)}"


def install(patches: Patches) -> None:
    observations.install(patches)
