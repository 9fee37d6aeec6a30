"""The strict guards that the user has chosen to do without."""

import difflib
import inspect
import itertools
import re
import weakref
from collections.abc import Callable
from types import CodeType
from typing import NamedTuple, Self

from tripguard._dynamo.hooks.features import RULES

KINDS = frozenset(kind for rule in RULES.values() for kind in rule.guards)
_LOCAL = re.compile(r"\bL\['(.*?)'\]")


class Label(NamedTuple):
    """What a strict guard is called in logs, and in `relax`."""

    kind: str
    subject: str
    owner: type | None = None

    def __str__(self) -> str:
        # Dynamo's recompile log writes the local L['x'] as x.
        subject = _LOCAL.sub(r"\1", self.subject) if "L['" in self.subject else self.subject
        return f"{self.kind}({subject})"


class Waiver:
    """Returned by `relax`. In force until `remove()` is called, or its `with` block ends."""

    def __init__(self, target: CodeType | type | None, guard: str | None) -> None:
        self._target = None if target is None else weakref.ref(target)
        self._guard = guard

    def remove(self) -> None:
        """Compile strictly again. Code that was compiled meanwhile keeps the guards it has."""
        _in_force.pop(self, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def covers(self, code: CodeType, label: Label | None) -> bool:
        """Whether this waives a guard of a compiled function; with no label, all of its guards."""
        if self._guard is not None and (label is None or self._guard not in (label.kind, str(label))):
            return False
        if self._target is None:
            return True
        target = self._target()
        if isinstance(target, type):
            owner = label.owner if label else None
            return owner is not None and type.__subclasscheck__(target, owner)
        return target is code

    def may_cover(self, code: CodeType) -> bool:
        """Whether this could waive any guard of a compiled function."""
        return self._target is None or isinstance(target := self._target(), type) or target is code


_in_force: dict[Waiver, None] = {}


def in_force() -> list[Waiver]:
    return list(_in_force)


def relax(target: Callable[..., object] | type | None = None, *, guard: str | None = None) -> Waiver:
    """Leave strict guards out of code that is compiled from now on. PyTorch's own guards stay.

    Args:
        target: A function, method or module, compiled or not, to relax the code compiled for it; or
            a class, to waive the guards on it and its subclasses. By default, all compiled code.
        guard: A guard as logs name it, such as `"CLASS_LOOKUP(Config.apply)"`, or a whole kind, such
            as `"CLASS_LOOKUP"`. By default, every strict guard of the target.
    """
    if target is None and guard is None:
        raise TypeError("relax() needs a target or a guard; enable(strict=False) relaxes everything")
    if guard is not None:
        _check_name(guard)
    waiver = Waiver(target if target is None or isinstance(target, type) else _code_of(target), guard)
    _in_force[waiver] = None
    return waiver


def _check_name(guard: object) -> None:
    if not isinstance(guard, str):
        raise TypeError(f"guard must be a string, such as 'CLASS_LOOKUP(Config.apply)', not {guard!r}")
    kind, opening, subject = guard.partition("(")
    if kind not in KINDS:
        similar = "".join(f" Did you mean {it}?" for it in difflib.get_close_matches(kind.upper(), KINDS, 1))
        raise ValueError(
            f"{guard!r} names no strict guard.{similar} The kinds are: {', '.join(sorted(KINDS))}"
        )
    if opening and not (re.fullmatch(r"\S(.*\S)?\)", subject) and _is_balanced(subject[:-1])):
        raise ValueError(f"{guard!r} is malformed. Write {kind!r}, or '{kind}(subject)' as the log has it")


def _is_balanced(subject: str) -> bool:
    unquoted = re.sub(r"""(['"])(?:\\.|.)*?\1""", "", subject)
    depths = [0, *itertools.accumulate((it == "(") - (it == ")") for it in unquoted)]
    return min(depths) == depths[-1] == 0


def _code_of(target: object) -> CodeType:
    """The code that Dynamo compiles when `target` is compiled and called."""
    function = getattr(target, "_orig_mod", target)
    if not inspect.isroutine(function) and callable(function):
        function = getattr(function, "forward", type(function).__call__)
    while hasattr(function, "_torchdynamo_orig_callable"):
        function = function._torchdynamo_orig_callable
    code = getattr(function, "__code__", None)
    if not isinstance(code, CodeType):
        raise TypeError(f"relax() takes a Python function, a module or a class, not {target!r}")
    return code
