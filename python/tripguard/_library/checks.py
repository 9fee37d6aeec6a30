"""Checks of the arguments that users give the library."""

from typing import Any

Scope = dict[str, Any]


def checked(value: Any, kind: type, what: str) -> Any:
    if type(value) is not kind:
        raise TypeError(f"{what} must be {kind.__name__}, not {type(value).__qualname__}")
    return value


def checked_scope(scope: object, what: str) -> Scope:
    if not isinstance(scope, dict):
        raise TypeError(f"the {what} must be a dict, not {type(scope).__qualname__}")
    return scope
