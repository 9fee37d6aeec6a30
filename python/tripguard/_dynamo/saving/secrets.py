"""Keeps the values of environment variables out of saved entries."""

import os
import re
from collections.abc import Iterable

from tripguard._dynamo.saving.errors import NotSaveable, Rejected
from tripguard._objects.fingerprints import digest

# A shorter value is kept out only if the trace has read its variable. Any other match is a coincidence.
_SHORTEST = 8
# It is a coincidence too when a value that is a plain word or a path turns up inside other text.
_COMMONPLACE = re.compile(r"[A-Za-z_.]+|/.*", re.DOTALL)


class Secrets:
    def __init__(self, read: Iterable[str]) -> None:
        """`read` has the names of the variables that the trace has read."""
        self._read = {name: os.environ[name] for name in read if os.environ.get(name)}
        self.variables: dict[str | bytes, str] = {}
        """The name of the variable that has each value."""
        long = {name: value for name, value in os.environ.items() if len(value) >= _SHORTEST}
        for name, value in (long | self._read).items():
            self.variables[os.fsencode(value)] = name
            if name in long:
                self.variables[value] = name
        self._distinctive = [it for it in long.values() if not _COMMONPLACE.fullmatch(it)]

    def value_inside(self, text: str) -> str:
        """A variable's value that is part of `text`, as a token is of a URL. Empty if there is none."""
        if len(text) >= _SHORTEST:
            for value in self._distinctive:
                if value in text:
                    return value
        return ""

    def value_around(self, text: str) -> str:
        """A value that the trace has read, and may have cut `text` out of. Empty if there is none."""
        if not self._read or len(text) < _SHORTEST or _COMMONPLACE.fullmatch(text):
            return ""
        return next((it for it in self._read.values() if text in it), "")

    def is_in(self, value: object, depth: int = 3) -> bool:
        if isinstance(value, str):
            return value in self.variables or bool(self.value_inside(value) or self.value_around(value))
        if isinstance(value, bytes):
            return value in self.variables
        if type(value) not in (tuple, list, set, frozenset, dict) or depth == 0:
            return False
        items = value.items() if type(value) is dict else value
        return any(self.is_in(it, depth - 1) for it in items)  # type: ignore[attr-defined]

    def require_absent(self, data: bytes) -> None:
        """Raise NotSaveable if the bytes hold a value that the trace read, and may have put in other text."""
        for name, value in self._read.items():
            if len(value) >= _SHORTEST and os.fsencode(value) in data:
                raise NotSaveable(f"it would hold the value of the environment variable {name}")


def fingerprint(name: str) -> str:
    return digest(name, os.environ.get(name))


def value_of(name: str, expected: str, as_bytes: bool) -> str | bytes:
    if fingerprint(name) != expected:
        raise Rejected(f"os.environ[{name!r}] has changed")
    return os.fsencode(os.environ[name]) if as_bytes else os.environ[name]
