"""Walks all that is reachable from some objects, and guards each part where it is first met."""

import collections
import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tripguard import _core
from tripguard._engine import guards, steps
from tripguard._engine.builder import Built, TreeBuilder
from tripguard._engine.kinds import PRESENT, Described, StepKind
from tripguard._library import changes
from tripguard._library.changes import Difference, Note, Spot, WeakValue
from tripguard._library.paths import Abbreviations
from tripguard._phrases.spelling import join, spell
from tripguard._phrases.values import describe
from tripguard._torch import pytorch

# The engine limits a tree's depth, so a longer chain of objects continues in another tree.
_DEEPEST = 400
# These are guarded by their contents, and by identity only if the walk reaches them twice.
_BY_CONTENTS = (
    *(list, tuple, dict, set, frozenset, collections.OrderedDict, collections.defaultdict),
    *(collections.deque, types.MethodType, types.MappingProxyType, slice),
)


class Stage(NamedTuple):
    """One tree. Its locals, named by number, are the pinned objects or the outputs of the stage before."""

    built: Built[Note]
    subjects: dict[int, Note]


class Part(NamedTuple):
    """An object, and how the walk got there."""

    value: Any
    place: Spot
    path: str
    depth: int


def _of_class(path: str, old: tuple[WeakValue, WeakValue, int], value: object) -> list[Difference]:
    former, kind, address = old
    if id(value) == address and former.recall() is value:
        return [Difference(join(path, "__class__"), kind.recall(), type(value))]
    return [Difference(path, former.recall(), value)]


class Walk:
    def __init__(self, on_death: Callable[[Difference, object], None]) -> None:
        """`on_death` is called when an object that is guarded by its address is freed."""
        self.held: list[object] = []
        self.paths = Abbreviations()
        self._on_death = on_death
        self._builder: TreeBuilder[Note] = TreeBuilder()
        self._subjects: dict[Spot, Note] = {}
        self._pending: collections.deque[Part] = collections.deque()
        self._postponed: list[Part] = []
        self._first: dict[int, Part] = {}
        self._relied_on: dict[int, object] = {}
        self._classes: dict[int, WeakValue] = {}
        self._done: set[object] = set()

    def run(self, roots: Iterable[tuple[str, object]], open_up: Callable[[Part], None]) -> list[Stage]:
        """Build the trees. `open_up` is called to guard the contents of each object."""
        trees = []
        starts = [(path, value, False) for path, value in roots]
        while starts:
            self._builder, self._subjects, self._postponed = TreeBuilder(), {}, []
            for index, (path, value, is_met) in enumerate(starts):
                root = Part(None, self._builder.root, "", 0)
                part = self.step(root, steps.Local(str(index), 0), value, path)
                if is_met:
                    self._pending.append(part)
                else:
                    self.visit(part)
            while self._pending:
                part = self._pending.popleft()
                if part.depth < _DEEPEST:
                    open_up(part._replace(path=self.paths.shorten(part.path)))
                else:
                    self._postponed.append(part)
            trees.append((self._builder, self._subjects, [it.place for it in self._postponed]))
            starts = [(it.path, it.value, True) for it in self._postponed]
        # A later stage can add a guard to an earlier one, so nothing is built until now.
        stages = []
        for builder, subjects, outputs in trees:
            built = builder.build(outputs)
            stages.append(Stage(built, {place.position: note for place, note in subjects.items()}))
        return stages

    def once(self, task: object) -> bool:
        """True the first time that it is called with this `task`."""
        is_new = task not in self._done
        self._done.add(task)
        return is_new

    def step(self, parent: Part, step: StepKind, value: object = PRESENT, path: str | None = None) -> Part:
        """Take a step, and guard only that it succeeds. By default `path` is spelled from the step."""
        place, path = parent.place.at(step), spell(parent.path, step) if path is None else path
        if place not in self._subjects:
            old = value if value is PRESENT or _core.is_constant(value) else WeakValue(value)
            self._subjects[place] = Note(path, old)
        return Part(value, place, path, parent.depth + 1)

    def note(self, part: Part) -> Note:
        return self._subjects.get(part.place) or Note(part.path, WeakValue(part.value))

    def visit(self, part: Part) -> None:
        """Guard the value, and queue it so that its contents are guarded too."""
        value = part.value
        if _core.is_constant(value):
            self.identify_only(part)
            return
        first = self._first.setdefault(id(value), part)
        if first is not part:
            if first.place is not part.place:
                self.identify(first)
                self.identify(part)
            return
        kind = type(value)
        if id(kind) not in self._classes:
            self._classes[id(kind)] = WeakValue(kind)
            self.rely_on(kind, join(part.path, "__class__"))
        old = (self.note(part).old, self._classes[id(kind)], id(value))
        part.place.require(Note(part.path, old, _of_class, covers=True), guards.Type(id(kind)))
        if kind not in _BY_CONTENTS:
            self.identify(part)
        self._pending.append(part)

    def identify_only(self, part: Part) -> None:
        """Guard a constant's value or an object's identity, but not its contents."""
        if _core.is_constant(part.value):
            part.place.require(self.note(part), guards.Exact(part.value))
        else:
            self.identify(part)

    def identify(self, part: Part) -> None:
        self.rely_on(part.value, part.path)
        part.place.require(Note(part.path, WeakValue(part.value), covers=True), guards.Is(id(part.value)))

    def rely_on(self, value: object, path: str) -> None:
        """Make sure that a new object which reuses this one's address cannot pass its guards."""
        if id(value) in self._relied_on:
            return
        self._relied_on[id(value)] = value
        change = Difference(path, describe(value), Described("another object"))
        reference = changes.weakly(value, functools.partial(self._on_death, change))
        if reference is not None:
            self.held.append(reference)
        elif is_leaf(value):
            self.held.append(value)
        # Anything else is also guarded by its contents, which the new object would have to match.


def is_leaf(value: object) -> bool:
    """Whether holding it keeps no other object alive: `object()`, a date, a NumPy scalar."""
    if pytorch.is_tensor(value) or pytorch.is_array(value) or type(value) in weakref.ProxyTypes:
        return False
    return type(value) not in (*_BY_CONTENTS, bytearray) and not gc.get_referents(value)
