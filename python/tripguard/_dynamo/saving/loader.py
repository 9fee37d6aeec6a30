"""Looks for a saved entry that fits a miss, and loads it."""

import json
import pickle
import random
import time
import zlib
from pathlib import Path
from typing import Any

import torch
from torch._dynamo import convert_frame

from tripguard import _core
from tripguard._dynamo.hooks.patches import first_line
from tripguard._dynamo.saving import archives, entries, folder, optimizers, settings, shapes, verification
from tripguard._dynamo.saving.attempts import GaveUp
from tripguard._dynamo.saving.context import Context, used
from tripguard._dynamo.saving.errors import Rejected
from tripguard._dynamo.saving.events import Event
from tripguard._dynamo.variants import budget
from tripguard._stats import tally
from tripguard._warnings import warn_once


def _warn_of(path: Path, error: BaseException) -> None:
    warn_once(
        f"Tripguard cannot load {path}, so it compiles the function again: {first_line(error)}.",
        cause="an entry that cannot be loaded",
    )


class Loader:
    def __init__(self, context: Context, variant: budget.Attempt | None) -> None:
        self._context, self._variant, self._met = context, variant, context.cache.met
        self._began = time.perf_counter()
        self.rejected: dict[Path, tuple[str, ...]] = {}
        """How each entry differs that this process has not met before."""
        self.salt: bytes | None = None
        """That of the function's other entries, so that one which is compiled again replaces its file."""
        self.to_verify: tuple[Path, verification.Outline] | None = None
        """Under `verify`: the entry that fits, and its graph."""

    def load(self) -> Any:
        """Returns Dynamo's answer to the miss, or a `GaveUp`, or None to have the frame traced."""
        context = self._context
        try:
            files = [it.path for it in context.cache.folder.entries_of(context.subfolder)]
        except OSError as error:
            _warn_of(context.cache.folder.path, error)
            return None
        # Try entries in the order of their compiles: one for fixed sizes comes first, and runs faster.
        alike = sorted(
            (it for it in files if it.name.startswith(context.key[:16])), key=lambda it: it.name[:20]
        )
        if alike:
            optimizers.fill_in_state(context.frame)
        rejected: dict[Path, tuple[str, ...]] = {}
        for path in alike:
            try:
                if (outcome := self._try(path)) or self.to_verify:
                    return outcome
            except Rejected as error:
                rejected[path] = error.args
        if files and not alike and files[0] not in self._met:
            rejected[files[0]] = self._other_settings(files[0])
        self.rejected = {path: it for path, it in rejected.items() if path not in self._met and it}
        return None

    def _other_settings(self, path: Path) -> tuple[str, ...]:
        try:
            manifest, parts = folder.read(path)
            now = self._context.salted_settings(bytes.fromhex(manifest["salt"]))
            return tuple(settings.differences(json.loads(zlib.decompress(parts["settings"])), now))
        except Exception:  # it was not going to be used
            return ("it was saved by another version of Tripguard",)

    def _try(self, path: Path) -> Any:
        asked, numbers = time.perf_counter(), random.getstate()
        try:
            with convert_frame.compile_lock:
                self._began += time.perf_counter() - asked  # that was another thread's compile
                # Loading may run the program's functions. Like a trace, it leaves random generators alone.
                with torch.random.fork_rng(
                    [torch.cuda.current_device()] if torch.cuda.is_available() else []
                ):
                    return self._load(path)
        except FileNotFoundError:  # another process has made room
            return None
        except Rejected:
            raise
        except Exception as error:
            _warn_of(path, error)
            if isinstance(error, archives.DamagedError):
                folder.remove(path)
                self._met.discard(path)
            raise Rejected(f"its file could not be loaded: {first_line(error)}") from error
        finally:
            random.setstate(numbers)

    def _load(self, path: Path) -> Any:
        context, code, explains = self._context, self._context.frame.f_code, path not in self._met
        manifest, parts = folder.read(path)
        if (manifest.get("key"), manifest.get("function")) != (context.key, context.name):
            raise archives.DamagedError("it holds the entry of other code")
        self.salt = salt = bytes.fromhex(manifest["salt"])
        # A variant that breaks the graph needs conditions, which only a trace can give it.
        if path in used.before_a_reset or (self._variant and not manifest["ends_the_call"]):
            return None
        if manifest["verifies"] and not _core.is_verifying():  # its bytecode fetches each input twice
            return None
        with context.reader(parts, salt) as reader:
            tree, built = context.check(reader, explains=explains, may_be_empty=manifest["fills_in"])
            sizes = (
                shapes.loaded(parts["shapes"], reader.texts)
                if "shapes" in parts and not self._variant
                else {}
            )
            if shapes.is_too_static(code, sizes):
                raise Rejected("it has fixed a size that this process has seen change")
            for attempt in pickle.loads(parts["attempts"]):
                with context.reader(attempt, salt) as other:
                    context.check(other, explains=explains, may_be_empty=manifest["fills_in"])
            reader.read(parts["results"])
            saved = None if manifest["gave_up"] else entries.read_code(reader)
            if manifest["fills_in"]:
                context.check_guards(built)
            outcome = None
            if saved is None:
                outcome = GaveUp(*manifest["gave_up"])
            elif _core.is_verifying():
                self.to_verify = path, manifest["graph"]
            else:
                loaded = entries.load_code(reader, saved, tree, built, context.frame_state)
                outcome = self._adopt(*loaded, manifest["ends_the_call"])
        shapes.recall(code, sizes)
        folder.mark_used(path)
        context.note_use(path)
        return outcome

    def _adopt(self, guarded: Any, managed: Any, owner: Any, ends_the_call: bool) -> Any:
        managed.backend, managed.ends_the_call = self._context.backend, ends_the_call
        outcome = convert_frame.wrap_guarded_code(guarded)
        if self._variant:
            managed.is_original, managed.invalidate = False, owner.invalidate
            budget.adopt(self._variant, outcome)
        tally.loaded_entries += 1
        self._context.report(Event("loaded", (), time.perf_counter() - self._began, guarded.guard_manager))
        return outcome
