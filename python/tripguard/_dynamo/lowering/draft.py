"""The engine's tree for one entry, while Dynamo is still adding to it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tripguard._engine.builder import Place, TreeBuilder

MARK = "strict guard"
"""The words that mark a strict guard in logs. Its label follows them."""


class Note(NamedTuple):
    """Where a guard came from. The text and the stack are shared with the stock tree."""

    verbose_parts: list[str]
    user_stack: Any
    strict: bool
    """Whether only strictness adds this guard."""
    label: str | None = None
    """The strict guard's name, where `relax` can waive it by itself."""


Spot = Place[Note]
_REPEATABLE = {f"add_{it}_guard" for it in ("lambda", "no_hasattr", "dict_contains", "set_contains")}


class Draft:
    def __init__(self, builder: Any, is_on: Callable[[str], bool]) -> None:
        self.builder = builder
        self.is_on = is_on
        """Whether a feature of `hooks.features` is on."""
        self.tree: TreeBuilder[Note] = TreeBuilder()
        self.problem: str | None = None
        # What is being built just now: the Dynamo guard, and the lines and names of a generated lambda.
        self.guard: Any = None
        self.strict = False
        self.source_text: tuple[list[str], Mapping[str, object]] | None = None
        self.tensors: list[Spot] = []
        """The places of the tensors whose sizes and strides are guarded."""
        self.kept_alive: list[object] = []
        """Objects that guards know by address, and that nothing else pins."""
        self.places: dict[Any, Spot] = {builder.guard_manager.root: self.tree.root}
        """The place of each stock manager. Holding the manager keeps its Python wrapper, and its identity."""
        self._leaves: set[tuple[Any, str]] = set()

    def named(self, source_name: str) -> Spot | None:
        """The place of the source with this name, if Dynamo has guarded it."""
        return self.places.get(self.builder._cached_guard_managers.get(source_name))

    def note(self, verbose_parts: list[str], user_stack: Any) -> Note:
        label = getattr(self.guard.create_fn, "strict_label", None) if self.strict else None
        return Note(verbose_parts, user_stack, self.strict, label=str(label) if label else None)

    def stock_dropped(self, manager: Any, kind: str) -> bool:
        """Whether stock drops this leaf guard as the second of its kind on a value. Call it once for each."""
        is_second = (manager, kind) in self._leaves
        self._leaves.add((manager, kind))
        return is_second and kind not in _REPEATABLE
