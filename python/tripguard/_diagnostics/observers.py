"""How a profile or an audit hears of what happens to entries. Otherwise there is no observer."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tripguard._diagnostics.functions import Function, of_frame
from tripguard._dynamo.hooks.attachment import Attachment
from tripguard._dynamo.hooks.patches import report_failure
from tripguard._reports.records import Recompile

if TYPE_CHECKING:  # on an unknown PyTorch this import may fail, and the observers must still load
    from tripguard._dynamo.runtime.entries import ManagedEntry


@dataclasses.dataclass
class Miss:
    """A call that is about to be compiled. It holds the call's variables, so it must not be kept."""

    code: types.CodeType
    variables: dict[str, Any]
    namespace: dict[str, Any]
    backend: object
    began: float = 0.0
    recompile: Recompile | None = None

    @functools.cached_property
    def function(self) -> Function:
        """Most misses are of frames that Dynamo skips, and nobody asks for their names."""
        return of_frame(self.code, self.variables, self.namespace)


class Observer:
    feature = "recording"
    """The report that it serves."""

    def attach(self, attachment: Attachment) -> None:
        """Tripguard has been enabled."""

    def missed(self, miss: Miss) -> None:
        """No entry fits a call."""

    def guarded(self, managed: ManagedEntry, output_graph: Any, build: Callable[[Any], None]) -> None:
        """An entry has its guards. `build` initialises another CheckFunctionManager, as stock would."""

    def served(self, miss: Miss, manager: Any, managed: ManagedEntry | None, seconds: float) -> None:
        """Dynamo has dealt with a miss. `manager` has the guards of the new entry, if there is one."""

    def dropped(self, managed: ManagedEntry) -> None:
        """PyTorch lets go of an entry."""

    def reset(self) -> None:
        """PyTorch has emptied its caches."""


observers: list[Observer] = []
_attached: list[Attachment] = []


def attach(attachment: Attachment) -> None:
    _attached.append(attachment)
    notify(lambda observer: observer.attach(attachment))


def detach() -> None:
    _attached.clear()


def add(observer: Observer) -> None:
    observers.append(observer)
    for attachment in _attached:
        observer.attach(attachment)


def notify(news: Callable[[Observer], object]) -> None:
    for observer in observers:
        try:
            news(observer)
        except Exception as error:
            report_failure(observer.feature, error)
