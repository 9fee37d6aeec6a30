"""Compares the manifest with the installed PyTorch."""

import dataclasses
import functools
import importlib
import re
import sys

from tripguard._dynamo.hooks import builder, manifest
from tripguard._dynamo.hooks.rows import RELEASES, Hook


def all_rows() -> list[Hook]:
    rows = list(builder.BUILDER_METHODS)
    for value in vars(manifest).values():
        group = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else [value]
        rows += [it for it in group if isinstance(it, Hook)]
    return rows


def version() -> str:
    return str((sys.modules.get("torch") or importlib.import_module("torch")).__version__)


def ported_release(text: str) -> int | None:
    """The N of 2.N. None for an unknown version: another release, a nightly or a pre-release."""
    found = re.fullmatch(r"2\.(\d+)\.\d+(\.post\d+)?(\+.*)?", text)
    return int(found[1]) if found and int(found[1]) in RELEASES else None


def is_official(text: str) -> bool:
    """Whether it is a known release as PyTorch's own project builds it, and not a vendor's build of one."""
    label = text.partition("+")[2]
    return ported_release(text) is not None and bool(re.fullmatch(r"|cpu|xpu|cu\d+|rocm[\d.]+", label))


def problems(release: int, *, trusting: bool, late_too: bool = False) -> dict[Hook, str]:
    """The rows in which the installed PyTorch is not like that release."""
    rows = (it for it in all_rows() if late_too or not it.is_late)
    found = {hook: text for hook in rows if (text := hook.problem(release, trusting=trusting))}
    return found | {hook: f"{hook.title(release)} is new" for hook in builder.unlisted_methods(release)}


@functools.cache
def _release_for(text: str) -> int:
    return ported_release(text) or min(reversed(RELEASES), key=lambda it: len(problems(it, trusting=False)))


def release() -> int:
    """The release whose rows apply: the installed one or, if that is unknown, the most similar one."""
    return _release_for(version())


@dataclasses.dataclass(frozen=True)
class Survey:
    release: int
    is_ported: bool
    problems: dict[Hook, str]

    @classmethod
    def take(cls) -> "Survey":
        """This must see PyTorch without Tripguard's patches."""
        is_ported = ported_release(version()) is not None
        return cls(release(), is_ported, problems(release(), trusting=is_ported))

    def obstacles(self, feature: str) -> list[str]:
        return list(dict.fromkeys(text for hook, text in self.problems.items() if feature in hook.needed_by))

    def late_obstacles(self, feature: str) -> list[str]:
        rows = (it for it in all_rows() if it.is_late and feature in it.needed_by)
        return [text for it in rows if (text := it.problem(self.release, trusting=self.is_ported))]


def guards_take_a_stack() -> bool:
    return release() >= builder.GUARDS_TAKE_A_STACK_SINCE


def explanation(text: list[str], stack: object) -> tuple[object, ...]:
    """The last arguments of every leaf guard: its text and, where PyTorch takes it, the user's stack."""
    return (text, stack) if guards_take_a_stack() else (text,)
