"""A value of the example, with its place in the guard tree. Every guard of the library is added at one."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from tripguard._engine import guards, steps
from tripguard._engine.builder import Place
from tripguard._engine.kinds import PRESENT, UNKNOWN, GuardKind, StepKind
from tripguard._library.changes import Difference, Note, WeakValue
from tripguard._phrases.spelling import join, spell
from tripguard._torch import pytorch


class Part(NamedTuple):
    place: Place[Note]
    path: str = ""
    value: Any = PRESENT
    depth: int = 0

    def step(self, step: StepKind, value: object = PRESENT, path: str | None = None) -> "Part":
        """Take a step to `value`, and guard only that it succeeds. By default `path` is spelled from it."""
        place, path = self.place.follow(step.native()), spell(self.path, step) if path is None else path
        if place.subject is None or (place.subject.old is PRESENT and value is not PRESENT):
            place.subject = Note(path, value if value is PRESENT else WeakValue(value))
        return Part(place, path, value, self.depth + 1)

    def fetch(self, step: StepKind, path: str | None = None) -> "Part":
        """Like `step`, but finds the value. Raises LookupError if there is none."""
        return self.step(step, step.native()(self.value), path)

    def attribute(self, name: str) -> "Part":
        return self.step(steps.Attribute(name), getattr(self.value, name))

    def member(self, name: str) -> "Part":
        """An item of this namespace, named as an attribute."""
        return self.fetch(steps.DictItem(name), join(self.path, name))

    def call(self, function: Callable[[], object], path: str) -> "Part":
        """The result of a function, which each check calls again."""
        return self.step(steps.Constant(function), path=path).step(steps.Call(), function(), path)

    def global_hooks(self) -> list["Part"]:
        """The dicts of the hooks that PyTorch runs for all modules."""
        home, names = pytorch.required().GLOBAL_HOOKS_HOME, pytorch.required().GLOBAL_HOOKS
        namespace = self.fetch(steps.Constant(vars(home)), home.__name__)
        return [namespace.member(name) for name in names]

    def named(self, path: str) -> "Part":
        return self._replace(path=path)

    def require(
        self,
        guard: GuardKind,
        old: object = UNKNOWN,
        differ: Callable[..., Iterable[Difference]] | None = None,
        covers: bool = False,
    ) -> None:
        """Add a guard. The other arguments are for its `Note`."""
        self.place.require(Note(self.path, old, differ, covers), guard)

    def require_constant(self) -> None:
        self.require(guards.Exact(self.value), self.value)

    def require_address(self) -> None:
        """The caller must see to it that no new object at this address passes."""
        self.require(guards.Is(id(self.value)), WeakValue(self.value), covers=True)
