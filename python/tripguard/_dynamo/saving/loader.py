"""Looks for a saved entry that fits a miss, or waits for one that another process compiles, and loads it."""

import functools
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
from tripguard._dynamo.recompiles import history
from tripguard._dynamo.saving import (
    archives,
    binaries,
    cargo,
    entries,
    frozen,
    late_imports,
    ranks,
    settings,
    shapes,
    shared_graphs,
    verification,
)
from tripguard._dynamo.saving.attempts import GaveUp
from tripguard._dynamo.saving.context import Context, used
from tripguard._dynamo.saving.errors import FrozenError, Rejected
from tripguard._dynamo.saving.events import Event, log
from tripguard._dynamo.saving.turns import Turn
from tripguard._dynamo.variants import budget
from tripguard._stats import tally
from tripguard._warnings import warn_once

_MOST_WAITS = 3


class Loader:
    def __init__(self, context: Context, variant: budget.Attempt | None) -> None:
        self._context, self._variant, self._met = context, variant, context.cache.met
        self._folder = context.cache.folder
        self._began = time.perf_counter()
        self._tried: set[str] = set()
        self._unloadable: tuple[str, str] | None = None
        self.rejected: dict[Path, tuple[str, ...]] = {}
        """How each entry differs that this process has not met before."""
        self.salt: bytes | None = None
        """That of the function's other entries, so that one which is compiled again replaces its file."""
        self.to_verify: tuple[Path, verification.Outline] | None = None
        """Under `verify`: the entry that fits, and its graph."""
        self.turn: Turn | None = None
        """If other processes with this miss are to wait for this one's compile."""

    def load(self, *, may_wait: bool) -> Any:
        """Returns Dynamo's answer to the miss, or a `GaveUp`, or None to have the frame traced."""
        outcome = None
        try:
            outcome = self._search_without_the_compiler()
            if not (outcome or self.to_verify):
                outcome = self._search(may_wait) or (None if self.to_verify else self._look_at_others())
        except OSError as error:
            self._unloadable = str(self._folder), first_line(error)
        except BaseException:
            self.end_turn()
            raise
        if outcome or self.to_verify:
            self.end_turn()
        elif self._unloadable and not self._context.cache.is_frozen:
            warn_once(
                "Tripguard cannot load {}, so it compiles the function again: {}.".format(*self._unloadable),
                cause="an entry that cannot be loaded",
            )
        return outcome

    def end_turn(self) -> None:
        if self.turn:
            self.turn.end()
        self.turn = None

    def _first_that_fits(self, names: Any) -> Any:
        for name in (it for it in names if it not in self._tried):
            self._tried.add(name)
            try:
                if (outcome := self._try(name)) or self.to_verify:
                    return outcome
            except Rejected as error:
                log.debug("%s: %s does not fit: %s", self._context.name, name, "; ".join(error.args))
                if error.args and self._is_new(name):
                    self.rejected[self._folder.path / name] = error.args
        return None

    def _is_new(self, name: str) -> bool:
        """A frozen job's error has to say how an entry differs even if it has served an earlier call."""
        return self._folder.path / name not in self._met or self._context.cache.is_frozen

    def _search_without_the_compiler(self) -> Any:
        """Each entry was saved with Inductor imported. That takes long, and few guards can tell."""
        if late_imports.has_the_compiler():
            return None
        outcome = self._first_that_fits(self._context.index.matches())
        if not outcome:
            late_imports.import_the_compiler()
            self._tried.clear()
            del self._context.index
        return outcome

    def _search(self, may_wait: bool) -> Any:
        """After a wait that has not helped, the index knows more, and only like calls wait for each other."""
        context, index, waited = self._context, self._context.index, set[str]()
        deadline = time.monotonic() + context.cache.seconds_for_a_compile
        while True:
            if (outcome := self._first_that_fits(index.matches())) or self.to_verify:
                return outcome
            name = index.turn_name()
            if not may_wait or self._folder.is_read_only or name in waited or len(waited) == _MOST_WAITS:
                return None
            if context.remarks.expect_no_entry():
                return None
            say = functools.partial(log.info, "%s: waiting for another process to compile it", context.name)
            self.turn, asked = Turn(self._folder.path / name), time.perf_counter()
            state = self.turn.take(deadline, say)
            self._began += time.perf_counter() - asked
            if state == "mine" and self._tried.issuperset(index.matches(is_local=True)):
                if index.turn_name() == name:
                    return None
            elif state == "done":
                self._tried.clear()  # one may have been replaced
                waited.add(name)
            self.end_turn()  # a load may take long, or start a collective
            may_wait = state != "alone"

    def _look_at_others(self) -> Any:
        index = self._context.index
        if others := index.others():
            return self._first_that_fits(filter(self._is_new, others))
        for name in filter(self._is_new, () if self._tried else index.others(under_any_key=True)):
            self.rejected[self._folder.path / name] = self._other_settings(name)
        return None

    def _other_settings(self, name: str) -> tuple[str, ...]:
        try:
            manifest, parts = self._folder.read(name)
            now = self._context.salted_settings(bytes.fromhex(manifest["salt"]))
            return tuple(settings.differences(json.loads(zlib.decompress(parts["settings"])), now))
        except Exception:  # it was not going to be used
            return ("it was saved by another version of Tripguard, or under another key",)

    def _try(self, name: str) -> Any:
        asked, numbers = time.perf_counter(), random.getstate()
        context = self._context
        try:
            with (
                convert_frame.compile_lock,
                frozen.loading(context.title if context.cache.is_frozen else None),
            ):
                self._began += time.perf_counter() - asked  # that was another thread's compile
                # Loading may run the program's functions. Like a trace, it leaves random generators alone.
                with torch.random.fork_rng(
                    [torch.cuda.current_device()] if torch.cuda.is_available() else []
                ):
                    return self._load(name)
        except FileNotFoundError:  # another process has made room, or the store is down
            return None
        except (Rejected, FrozenError):
            raise
        except Exception as error:
            self._unloadable = f"{self._folder}/{name}", first_line(error)
            if isinstance(error, archives.DamagedError):
                self._folder.remove(name)
                self._met.discard(self._folder.path / name)
            raise Rejected(f"its file could not be loaded: {first_line(error)}") from error
        finally:
            random.setstate(numbers)

    def _load(self, name: str) -> Any:
        context, code, explains = self._context, self._context.frame.f_code, self._is_new(name)
        path = self._folder.path / name
        manifest, parts = archive = self._folder.read(name)
        if (manifest.get("key"), manifest.get("function")) != (context.key, context.name):
            raise archives.DamagedError("it holds the entry of other code")
        self.salt = salt = bytes.fromhex(manifest["salt"])
        # A variant that breaks the graph needs conditions, which only a trace can give it.
        if path in used.before_a_reset or (self._variant and not manifest["ends_the_call"]):
            return None
        if manifest["verifies"] and not _core.is_verifying():  # its bytecode fetches each input twice
            return None
        context.prepare()
        carried = cargo.Cargo(manifest["compiles_backward"], parts, manifest["tracer"])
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
            if manifest["at_the_limit"]:  # a trace would come to nothing, so Dynamo may as well give up now
                if (miss := history.current.get()) and miss.is_past_limit and not miss.may_compile:
                    miss.gives_up = True
                return None
            reader.read(parts["results"])
            if "changes" in parts:
                shared_graphs.recall_changes(parts["changes"], reader.texts)
            self._folder.fetch_blobs(archive)
            binaries.start_triton(parts)
            with cargo.carrying(carried), ranks.watching(reads := ranks.Reads()):
                saved = None if manifest["gave_up"] else entries.read_code(reader)
            if reads.rank and manifest["rank"] is None:
                raise Rejected("the backend now relies on the rank")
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
        log.info("%s: hit, under the key %s: %s", context.name, context.key[:16], name)
        shapes.recall(code, sizes)
        context.index.mark_used(name)
        context.note_use(path)
        if not self._folder.is_read_only:
            carried.add_parts = context.adder(name)
        carried.add_new_records()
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
