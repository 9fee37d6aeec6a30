"""The events that a profile or an audit receives. Without one of those, there are no observers."""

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
from tripguard._reports.records import Change, Line, Recompile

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
    """False for a frame in which Dynamo found nothing to compile: its calls do not count as eager."""
    was_loaded: bool = False

    @classmethod
    def of(cls, frame: Any, backend: object = None) -> Miss:
        return cls(frame.f_code, frame.f_locals, frame.f_globals, backend)

    @functools.cached_property
    def function(self) -> Function:
        """Lazy, since most misses are of frames that Dynamo skips, whose names are never needed."""
        return of_frame(self.code, self.variables, self.namespace)


class Observer:
    feature = "recording"
    """The feature (a key of `FEATURES`) that is blamed if this observer raises."""

    def attach(self, attachment: Attachment) -> None:
        """Tripguard has been enabled."""

    def missed(self, miss: Miss) -> None:
        """No entry fits a call."""

    def guarded(self, managed: ManagedEntry, output_graph: Any, build: Callable[[Any], None]) -> None:
        """An entry has its guards. `build` initialises another CheckFunctionManager, as stock would."""

    def served(self, miss: Miss, manager: Any, managed: ManagedEntry | None, clock: Clock) -> None:
        """Dynamo has dealt with a miss. `manager` has the guards of the new entry, if there is one."""

    def running_eagerly(self, frame: Any, skip: Skip, backend: object) -> object:
        """The call is about to run eagerly. The result is kept alive until the call returns.

        `backend` is None if the call has already been reported as a miss.
        """

    def eager_period(self, frame: Any) -> int:
        """Of the later calls of code that Dynamo has given up on, `running_eagerly` gets one in this many."""
        return 0  # none

    def counting(self, frame: Any, count: EagerCount) -> None:
        """`count` will count the eager calls of this code that do not reach `running_eagerly`."""

    def lost_guards(self, function: str | None, reason: str) -> None:
        """This function, or every one, runs without some of its guards."""

    def replayed(self, captured_at: Line | None, changes: list[Change]) -> None:
        """For an audit: a CUDA graph that the program has captured is replayed, with these changes since."""

    def forked(self) -> None:
        """Called in a forked child. What was recorded before the fork is for the parent to report."""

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


def tell_served(miss: Miss, manager: Any, managed: ManagedEntry | None, clock: Clock) -> None:
    if manager is not None:
        manager._tripguard_function = miss.function
    if managed is not None:
        managed.on_drop.append(lambda: notify(lambda observer: observer.dropped(managed)))
    notify(lambda observer: observer.served(miss, manager, managed, clock))


def notify(news: Callable[[Observer], object]) -> None:
    for observer in observers:
        try:
            news(observer)
        except Exception as error:
            report_failure(observer.feature, error)
