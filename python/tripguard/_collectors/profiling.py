"""Collects a profile: it gives each entry a meter, and notes each compile and each call that runs eagerly."""

import collections
import dataclasses
import functools
import os
import time
import types
from collections.abc import Callable
from typing import Any

import torch

from tripguard import _core
from tripguard._collectors import functions, lines, warmth
from tripguard._collectors.accounts import Account, as_data
from tripguard._collectors.breaks import Break, Skip
from tripguard._collectors.functions import Function
from tripguard._collectors.inventory import Inventory
from tripguard._collectors.observers import Miss, Observer
from tripguard._collectors.phases import Clock
from tripguard._dynamo.runtime.entries import ManagedEntry
from tripguard._dynamo.runtime.trampolines import never_compile
from tripguard._phrases.values import ObjectNames
from tripguard._reports import profiles
from tripguard._reports.wording import IN_WRAPPER

_MOST_KNOWN_OBJECTS = 4096
_TIMED_EAGER_CALLS = 32
_WARM_UP_CALLS = 8
_SAMPLE_PERIOD = 97  # a prime, so that it does not fall in step with the program's loop


@dataclasses.dataclass
class _EagerCode:
    """Code that Dynamo has given up on. If it is a wrapper, each call may be for another function."""

    code: types.CodeType
    """Kept alive, since its address is the key of this record."""
    variable: str | None
    """For a wrapper, the closure variable that holds the wrapped function."""
    accounts: dict[int, Account] = dataclasses.field(default_factory=dict)
    """By the address of what is in that variable."""
    last_seen: Account | None = None
    counts: dict[_core.EagerCount, int] = dataclasses.field(default_factory=dict)
    """For each native counter, how many of its calls have been added to an account."""

    def share_out(self) -> None:
        """Add the calls that only the engine counted to the account of the last call that Python saw."""
        for count in list(self.counts):
            calls = count.calls
            new, self.counts[count] = calls - self.counts[count], calls
            if self.last_seen:
                self.last_seen.untimed_eager_calls += new


class _GuardsWithin:
    """Lives as long as one timed eager call, and then notes how long guards were checked meanwhile."""

    def __init__(self, account: Account, in_guards: Callable[[], float]) -> None:
        self._account, self._in_guards, self._before = account, in_guards, in_guards()

    @never_compile
    def __del__(self) -> None:
        self._account.guards_while_eager += max(self._in_guards() - self._before, 0.0)


class Profiler(Observer):
    def __init__(self, began: float, on_news: Callable[[], None]) -> None:
        """`began` is the program's start, by `time.time()`."""
        self._began = time.perf_counter() - (time.time() - began)
        self._on_news = on_news
        self._accounts: dict[object, Account] = {}
        self._without_work: dict[object, dict[str, Any]] = {}
        """The frames in which Dynamo found nothing to compile."""
        self._eager: dict[int, _EagerCode] = {}
        """By the address of the code."""
        _core.set_profile(True)

    def _account(self, function: Function) -> Account:
        key = function.name, function.defined_at, function.frame
        return self._accounts.get(key) or self._accounts.setdefault(key, Account(function))

    def _when(self, clock: Clock) -> dict[str, Any]:
        return {"at": clock.began - self._began, "seconds": clock.seconds}

    def _charge(self, account: Account | None, clock: Clock) -> None:
        """Add a compile's time to the account, and exclude it from the eager calls that it interrupted."""
        if account:
            account.phases = {phase: it + clock.phases[phase] for phase, it in account.phases.items()}
        for other in list(self._accounts.values()):
            if other.eager.is_running:
                other.compiling_while_eager += clock.seconds + clock.waited

    def served(self, miss: Miss, manager: Any, managed: ManagedEntry | None, clock: Clock) -> None:
        if miss.skip and not miss.is_counted:
            self._note_frame_without_work(miss, miss.skip, clock)
            return
        account = self._account(miss.function)
        self._charge(account, clock)
        account.skip = miss.skip or account.skip
        account.cache_notes.update(dict.fromkeys(clock.cache_notes))
        ends_at = self._note_breaks(account, miss, clock, has_entry=manager is not None)
        account.unchecked_calls += manager is not None and not miss.skip
        account.entries += manager is not None
        account.fallback_entries += manager is not None and not (managed and managed.thin_root)
        if miss.was_loaded:
            account.loads.append(self._when(clock))
        elif clock.compile_id or miss.recompile:
            self._note_compile(account, miss, manager, clock)
        if managed is not None and managed.thin_root is None:
            managed.call_on_stock_hit(functools.partial(account.count_stock_hit, ends_at))
        elif managed is not None:
            account.live[managed.entry] = Inventory(managed, account.function, ends_at, bool(miss.skip))
        self._on_news()

    def _note_compile(self, account: Account, miss: Miss, manager: Any, clock: Clock) -> None:
        account.recompiles += miss.recompile is not None
        outcome = "eager" if miss.skip else "compiled" if manager else "failed"
        first: Any = {"outcome": outcome, "called_at": None, "changes": [], "omitted": 0}
        first |= {"shared": False, "generalised": ()}
        told = dataclasses.asdict(miss.recompile) if miss.recompile else first
        account.abandoned_recompiles += miss.recompile is not None and told["outcome"] != "compiled"
        row = self._when(clock) | {name: told[name] for name in first}
        row |= {"own_line": as_data(lines.own()), "backward_seconds": 0.0}
        modules = {id(it) for it in miss.variables.values() if issubclass(type(it), torch.nn.Module)}
        row["new_module"] = not modules <= account.modules
        account.modules |= modules
        account.compiles.append(row)
        clock.on_backward.append(functools.partial(self._backward_compiled, account, row))

    def _backward_compiled(self, account: Account, forward: dict[str, Any], clock: Clock) -> None:
        self._charge(account, clock)
        forward["backward_seconds"] += clock.seconds
        account.backward_compiles.append(self._when(clock))
        self._on_news()

    def _note_breaks(self, account: Account, miss: Miss, clock: Clock, *, has_entry: bool) -> Break | None:
        """Record a compile's graph breaks, and return the first.

        The first is charged for the second trace up to it, and for one more set of guards. Any others came up
        while Dynamo tried to resume after it.
        """
        for found in clock.breaks:
            account.breaks[found].count += 1
        first: Break | None = next(iter(clock.breaks), None)
        if first is not None:
            seconds = clock.phases["tracing"] - clock.breaks[first] + clock.phases["guards"]
            account.breaks[first].seconds += seconds
            account.breaks[first].recompile_seconds += seconds if miss.recompile else 0.0
            account.breaks[first].calls += has_entry
        return first

    def _note_frame_without_work(self, miss: Miss, skip: Skip, clock: Clock) -> None:
        """Leaves out the thousands of frames of installed packages that Dynamo skips without tracing."""
        is_of_interest = clock.compile_id or lines.is_own(miss.code.co_filename)
        if not (is_of_interest or warmth.was_given_to_compile(miss.code)):
            return
        self._charge(None, clock)
        function = miss.function
        blank: dict[str, Any] = {
            "name": function.name,
            "defined_at": as_data(function.defined_at),
            "reason": skip.reason,
        }
        blank |= {"at": None, "eager_calls": None, "compile_seconds": 0.0}
        row: Any = self._without_work.setdefault((function.name, function.defined_at), blank)
        row["compile_seconds"] += clock.seconds

    def eager_period(self, frame: Any) -> int:
        """Each function's first eager calls are timed. A sample of the rest tells whom a wrapper serves."""
        if self._account_of(frame).eager.laps < _TIMED_EAGER_CALLS:
            return 1
        return _SAMPLE_PERIOD if self._eager_code(frame).variable else 0

    def counting(self, frame: Any, count: _core.EagerCount) -> None:
        self._eager_code(frame).counts[count] = 0

    def running_eagerly(self, frame: Any, skip: Skip, backend: object) -> object:
        known, account = self._eager_code(frame), self._account_of(frame)
        if known.last_seen is not account:
            known.share_out()
            known.last_seen = account
        if not skip.shared:
            account.skip = skip
        elif not (account.skip and account.skip.shared is skip.shared):  # its line may be another function's
            account.skip = skip._replace(at=lines.own())
        running = [it for it in list(self._accounts.values()) if it.eager.is_running and it is not account]
        account.timed_within[max(running, key=lambda it: it.last_timed, default=None)] += 1
        if account.eager.laps >= _WARM_UP_CALLS and not (account.warm_up[0] or account.eager.is_running):
            account.warm_up = account.timed()
        account.last_timed = time.perf_counter()
        # A recursive call lies within the outer one. A tuple frees its last item first, which ends the lap.
        guards = None if account.eager.is_running else _GuardsWithin(account, self._guard_seconds)
        return guards, _core.Lap(account.eager)

    def _guard_seconds(self) -> float:
        return sum(it.guard_seconds() for it in list(self._accounts.values()))

    def _eager_code(self, frame: Any) -> _EagerCode:
        code = frame.f_code
        if (known := self._eager.get(id(code))) is None:
            known = self._eager[id(code)] = _EagerCode(code, functions.wrapped_variable(code, frame.f_locals))
        return known

    def _share_out(self) -> None:
        for known in list(self._eager.values()):
            known.share_out()

    def _account_of(self, frame: Any) -> Account:
        known = self._eager_code(frame)
        variable, accounts = known.variable, known.accounts
        address = id(frame.f_locals.get(variable)) if variable else 0
        if (account := accounts.get(address)) is None:
            if len(accounts) >= _MOST_KNOWN_OBJECTS:
                accounts.clear()
            account = accounts[address] = self._account(Miss.of(frame).function)
        return account

    def dropped(self, managed: ManagedEntry) -> None:
        for account in list(self._accounts.values()):
            if managed.entry in account.live:
                account.drop(managed.entry)

    def reset(self) -> None:
        self._share_out()
        self._eager.clear()

    def forked(self) -> None:
        self._share_out()
        self._without_work.clear()
        for account in self._accounts.values():
            account.start_afresh()

    def report(self) -> dict[str, Any]:
        self._share_out()
        names, accounts = ObjectNames(), list(self._accounts.values())
        rows = {
            account: account.report(names) | {"name": name}
            for account, name in zip(accounts, _names([it.function for it in accounts]), strict=True)
            if not account.is_idle
        }
        _add_own_eager_seconds(rows)
        seconds = time.perf_counter() - self._began
        return profiles.assemble(list(rows.values()), list(self._without_work.values()), seconds)


def _add_own_eager_seconds(rows: dict[Account, dict[str, Any]]) -> None:
    """Each function's eager time without the eager time and the guards of those that it calls."""
    unguarded = {it: row["eager_seconds"] - it.estimate(row["eager_calls"])[1] for it, row in rows.items()}
    inside: collections.defaultdict[Account | None, float] = collections.defaultdict(float)
    for account, seconds in unguarded.items():
        for caller, laps in list(account.timed_within.items()):
            inside[caller] += seconds * laps / account.timed_within.total()
    for account, row in rows.items():
        row["own_eager_seconds"] = max(unguarded[account] - inside[account], 0.0)


def _names(listed: list[Function]) -> list[str]:
    """Unique names. Among frames with one name and place, wrappers are marked and the rest numbered."""
    sharing = collections.Counter((it.name, it.defined_at) for it in listed)
    seen: collections.Counter[object] = collections.Counter()
    names = []
    for function in listed:
        name, (file, number, *_) = function.name, function.frame
        if function.wrapped and sharing[name, function.defined_at] > 1:
            name = f"{name}{IN_WRAPPER}{os.path.basename(file)}:{number}"
        seen[name, function.defined_at] += 1
        names.append(name if (count := seen[name, function.defined_at]) == 1 else f"{name} ({count})")
    return names
