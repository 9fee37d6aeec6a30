"""Changes to PyTorch's modules and classes that can be taken back."""

from collections.abc import Callable
from typing import Any

_ABSENT = object()


class Patches:
    """Remembers each change, and undoes them all in reverse order."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute of a module, class or object."""
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)

        def undo() -> None:
            if before is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, before)

        self.on_undo(undo)

    def wrap(self, owner: object, name: str, wrapper: Callable[[Any], object]) -> None:
        """Replace a function or method by `wrapper(original)`."""
        self.set(owner, name, wrapper(getattr(owner, name)))

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
