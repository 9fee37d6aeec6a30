"""Finds the reasons for graph breaks and skipped frames in Dynamo's logs and metrics."""

import inspect
import re
import types
from typing import Any, NamedTuple

from torch._dynamo import utils
from torch._guards import TracingContext

from tripguard._collectors import lines, phases
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._phrases.values import clipped
from tripguard._reports.records import Line

_LONGEST_REASON = 300
_LONGEST_HINT = 700  # a hint often ends with the name of the setting to change
_NO_WORK = re.compile(r"No ops traced|no tensor-related objects")
_FOLLOWED_BY = "*** While handling this graph break, another graph break occurred: ***"


class Break(NamedTuple):
    reason: str
    hint: str
    """The first hint in Dynamo's message."""
    at: Line | None
    """The innermost line in the user's own code."""
    inside: Line | None
    """The innermost line of all, if that is in an installed package."""


class SharedLimit(NamedTuple):
    wrapper: str
    users: tuple[tuple[str, int], ...]
    """Each function with its number of entries, the largest first."""


class Skip(NamedTuple):
    """Why a call of a frame runs eagerly."""

    cause: str
    """`limit`; `failed` if Dynamo tried to compile it; `skipped` if it saw nothing to compile."""
    reason: str
    at: Line | None
    shared: SharedLimit | None = None

    def used_up_by(self, function: str) -> str | None:
        """The function with the most entries, if this one has to share its limit."""
        users = self.shared.users if self.shared else ()
        return users[0][0] if any(name != function for name, _ in users) else None

    def of(self, function: str) -> "Skip":
        """A copy whose reason says so, if other functions have used up this one's recompile limit."""
        if not (self.shared and self.used_up_by(function)):
            return self
        (name, most), total = self.shared.users[0], sum(count for _, count in self.shared.users)
        reason = f"it shares the recompile limit of the wrapper {self.shared.wrapper}, "
        return self._replace(reason=f"{reason}where {name} has {most} of the {total} entries")


def _summary(message: str) -> str:
    """The title and explanation of Dynamo's message, and the title of a second break if one followed."""
    first, *later = (it.strip() for it in message.split(_FOLLOWED_BY))
    title, _, rest = first.partition("\n")
    explanation = re.search(r"^\s*Explanation: (.+)", rest, re.MULTILINE)
    text = clipped(f"{title}: {explanation[1].strip()}" if explanation else title, _LONGEST_REASON)
    return text + "".join(f" (and then: {it.splitlines()[0]})" for it in later[:1] if it)


def _logged(_translator: Any, _code_options: Any, reason: str = "", *more: Any, **named: Any) -> None:
    if (clock := phases.current()) is None:
        return
    error = named.get("exc", next(iter(more), None))
    # PyTorch 2.10 gives only text, in which the error follows a line of its own.
    message = str(error) if isinstance(error, Exception) else reason.split(":\n\n", 1)[-1]
    stack = getattr(error, "real_stack", None) or named.get("user_stack") or TracingContext.extract_stack()
    places = [(it.filename, it.lineno or 0, it.name) for it in reversed(stack)]
    at, hint = lines.own(places), re.search(r"^\s*Hint: (.+)", message, re.MULTILINE)
    inside = lines.line(*places[0]) if places else None
    hint_text = clipped(hint[1], _LONGEST_HINT) if hint else ""
    found = Break(_summary(message), hint_text, at, None if inside == at else inside)
    clock.breaks.setdefault(found, clock.traced_so_far())


def failure(clock: phases.Clock) -> str | None:
    """Why Dynamo failed to compile a frame, for a miss that gave no code. None if it did not try."""
    if clock.breaks:
        return str(next(iter(clock.breaks)).reason)
    records = reversed(list(utils.get_compilation_metrics())) if clock.compile_id else ()
    record = next((it for it in records if str(it.compile_id) == str(clock.compile_id)), None)
    if record is None or not record.fail_type:
        return None
    if record.fail_type == "Unsupported":
        return _summary(record.fail_reason or "")
    return clipped(
        f"{record.fail_type}: {' '.join((record.fail_reason or '').splitlines()[:2])}", _LONGEST_REASON
    )


def is_generator(code: types.CodeType) -> bool:
    return bool(code.co_flags & (inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR))


def why_skipped(code: types.CodeType, outcome: Any) -> str:
    if is_generator(code):
        return "Dynamo compiles a generator or a coroutine only as a part of the function that calls it"
    reason = getattr(outcome, "skip_reason", None)
    if not reason or _NO_WORK.search(reason):
        return "Dynamo found nothing in it to compile"
    return clipped(reason.splitlines()[0], _LONGEST_REASON)


def install(patches: Patches) -> None:
    patches.before(manifest.BREAK_LOGGED, _logged)
