"""How a profile or an audit hears of what happens to entries. Otherwise there is no observer."""

from __future__ import annotations

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tripguard._collectors.functions import Function, of_frame
from tripguard._core import EagerCount
from tripguard._dynamo.hooks.attachment import Attachment
from tripguard._dynamo.hooks.patches import report_failure
from tripguard._reports.records import Recompile

if TYPE_CHECKING:  # on an unknown PyTorch this import may fail, and the observers must still load
    from tripguard._collectors.breaks import Skip
    from tripguard._collectors.phases import Clock
    from tripguard._dynamo.runtime.entries import ManagedEntry


@dataclasses.dataclass
class Miss:
    """A call that is about to be compiled. It holds the call's variables, so it must not be kept."""

    code: types.CodeType
    variables: dict[str, Any]
    namespace: dict[str, Any]
    backend: object
    recompile: Recompile | None = None
    skip: Skip | None = None
    """Why the call runs eagerly, once that is known."""
    is_counted: bool = True
    """False for a frame in which Dynamo found nothing to compile. Its calls are no loss."""
    was_loaded: bool = False
    cache_notes: tuple[str, ...] = ()
    """Why no saved entry fitted, and why the new one was not saved."""

    @classmethod
    def of(cls, frame: Any, backend: object = None) -> Miss:
        return cls(frame.f_code, frame.f_locals, frame.f_globals, backend)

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

    def served(self, miss: Miss, manager: Any, managed: ManagedEntry | None, clock: Clock) -> None:
        """Dynamo has dealt with a miss. `manager` has the guards of the new entry, if there is one."""

    def running_eagerly(self, frame: Any, skip: Skip, backend: object) -> object:
        """The call is about to run eagerly. The result is kept until it returns.

        `backend` is None if the call has been told of as a miss.
        """

    def wants_each_eager_call(self, frame: Any) -> bool:
        """Whether `running_eagerly` has to be called again for code that Dynamo has given up on."""
        return False

    def wants_some_eager_calls(self, frame: Any) -> bool:
        """Whether it has to be called for a sample of the later ones."""
        return False

    def counting(self, frame: Any, count: EagerCount) -> None:
        """This will have the eager calls of the frame's code for which `running_eagerly` is not called."""

    def lost_guards(self, function: str | None, reason: str) -> None:
        """This function, or every one, runs without some of its guards."""

    def forked(self) -> None:
        """This is a new process. What has been noted so far is for its parent to report."""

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
