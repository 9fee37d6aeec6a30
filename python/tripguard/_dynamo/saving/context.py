"""What loading and saving both know of one miss, and the check of saved guards that both make."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch

from tripguard import _core
from tripguard._dynamo.lowering.draft import Note
from tripguard._dynamo.saving import binaries, constant_results, entries, events, optimizers, trees
from tripguard._dynamo.saving.errors import NotSaveable, Rejected
from tripguard._dynamo.saving.folder import Folder
from tripguard._dynamo.saving.index import Index
from tripguard._dynamo.saving.reading import Reader
from tripguard._dynamo.saving.remarks import Remarks
from tripguard._dynamo.untraced.steps import is_empty
from tripguard._engine.builder import Built, Failure, Place, TreeBuilder
from tripguard._engine.guards import DictHas
from tripguard._engine.kinds import GuardKind
from tripguard._objects.fingerprints import digest


class Wording(Protocol):
    """What the cache needs from the reports, which know the user's own names for things."""

    def is_auditing(self) -> bool:
        """Whether an audit is running. It needs the trace of each entry, so nothing is loaded or saved."""

    def speller(self, frame: Any, built: Built[Note]) -> Callable[[int], str]:
        """A function that gives the source at a position of the tree, in the user's names."""

    def differences(self, frame: Any, built: Built[Note], failures: list[Failure]) -> list[str]:
        """Describe each failing guard in one line."""

    def title(self, frame: Any) -> str:
        """The name of the frame's function, with its file and line."""

    def line(self, frame: Any, stack: Any) -> str:
        """The user's innermost line in the stack, or else the first line of the frame's function."""


class UsedFiles:
    """The files that this process has written or loaded. A reset asks for a new trace of what they hold."""

    def __init__(self) -> None:
        self.since_the_last_reset: set[Path] = set()
        self.before_a_reset: set[Path] = set()

    def reset(self) -> None:
        self.before_a_reset |= self.since_the_last_reset
        self.since_the_last_reset.clear()


used = UsedFiles()


@dataclasses.dataclass
class DiskCache:
    folder: Folder
    wording: Wording
    resumes_directly: bool
    is_frozen: bool
    seconds_for_a_compile: float
    met: set[Path] = dataclasses.field(default_factory=set)
    """The files that this process has written, loaded or counted as rejected."""


@dataclasses.dataclass
class Context:
    """It holds the frame, so it must not outlive the miss."""

    cache: DiskCache
    frame: Any
    frame_state: dict[str, Any]
    backend: object
    name: str
    subfolder: str
    settings: dict[str, str] = dataclasses.field(default_factory=dict)
    constant_results: dict[object, Any] = dataclasses.field(default_factory=dict)
    """Of the calls under `assume_constant_result` that loading has made."""

    @functools.cached_property
    def key(self) -> str:
        return digest(self.settings)

    @functools.cached_property
    def index(self) -> Index:
        return Index(self.cache.folder, self.subfolder, self.key, self.frame, self.prepare)

    @functools.cached_property
    def remarks(self) -> Remarks:
        return Remarks(self.cache.folder, f"{self.subfolder[:16]}/{self.key[:16]}")

    @functools.cached_property
    def prepare(self) -> Callable[[], object]:
        """To be called before an entry is compared with the call."""
        return functools.cache(functools.partial(optimizers.fill_in_state, self.frame))

    @property
    def has_a_key(self) -> bool:
        return "the function's code" in self.settings

    @property
    def title(self) -> str:
        return self.cache.wording.title(self.frame)

    def salted_settings(self, salt: bytes) -> dict[str, str]:
        """A value that begins with `#` is a hash."""
        return {
            name: f"#{digest(salt, it)[:12]}" if it[:1] == "#" else it for name, it in self.settings.items()
        }

    def reader(self, parts: Mapping[str, bytes], salt: bytes) -> Reader:
        reader = Reader(self.frame, self.backend, parts, salt, self._spell)
        reader.calls = constant_results.Calls(self.constant_results)
        return reader

    def _spell(self, steps: list[_core.Step]) -> str:
        builder: TreeBuilder[Note] = TreeBuilder()
        place = functools.reduce(Place.follow, steps, builder.root)
        return self.cache.wording.speller(self.frame, builder.build())(place.position)

    def check(
        self, reader: Reader, *, explains: bool = True, may_be_empty: bool = False
    ) -> tuple[trees.SavedTree, Built[Note]]:
        """Check an entry's guards and requirements on this call. Raises Rejected."""
        try:
            tree, built = entries.load_guards(reader)
            self.check_guards(built, explains=explains, may_be_empty=may_be_empty)
            with torch._C.DisableTorchFunction():
                reader.read(reader.parts["requirements"])
        except NotSaveable as error:
            raise Rejected(str(error)) from error
        return tree, built

    def check_guards(self, built: Built[Note], *, explains: bool = True, may_be_empty: bool = False) -> None:
        """With `may_be_empty`, pass over what untraced code has yet to fill in on first use."""
        variables = self.frame.f_locals
        if not built.failures(variables, exhaustive=False):
            return
        failures = built.failures(variables) if explains or may_be_empty else []
        if not may_be_empty or (failures := [it for it in failures if not _is_unfilled(built, it)]):
            raise Rejected(
                *self.cache.wording.differences(self.frame, built, failures[: events.MOST_REASONS])
            )

    def adder(self, name: str) -> Callable[[Mapping[str, bytes]], None]:
        """A function that adds late parts to an entry. They may have its first Triton kernel."""
        folder = self.cache.folder
        return lambda parts: folder.add_parts(name, {**parts, **binaries.of_triton()})

    def note_use(self, path: Path) -> None:
        self.cache.met.add(path)
        used.since_the_last_reset.add(path)

    def report(self, event: events.Event) -> None:
        for listener in events.listeners:
            listener(self.frame, event)


def _is_unfilled(built: Built[Note], failure: Failure) -> bool:
    guard = (
        GuardKind.of(built.node(failure.position).guards[failure.number]) if failure.what == "guard" else None
    )
    is_absent = failure.what == "step" or (isinstance(guard, DictHas) and guard.wanted)
    return (is_absent or all(map(is_empty, failure.values))) and all(
        it.strict for it in built.notes_of(failure)
    )
