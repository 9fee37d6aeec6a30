"""What differs between PyTorch versions, as far as strict guards care."""

import contextlib
from collections.abc import Iterator
from typing import Any


def first_of(owner: object, *names: str) -> str:
    """The first of a hook point's names that this version has."""
    for name in names:
        if hasattr(owner, name):
            return name
    raise AttributeError(f"{getattr(owner, '__name__', owner)} has no {names[0]}")


def all_of(owner: object, *names: str) -> list[str]:
    """Those of some optional hook points that this version has."""
    return [name for name in names if hasattr(owner, name)]


def getattr_method(variable_class: type) -> str:
    """The method through which a kind of Dynamo variable traces `value.name`."""
    return first_of(variable_class, "tp_getattro_impl", "var_getattr")


def slot_tables() -> list[tuple[Any, str]]:
    """The cached functions that tell Dynamo which operators a class supports."""
    from torch._dynamo import variables

    places = [("object_protocol", "_get_cached_slots"), ("base", "_tp_type"), ("base", "_compute_slotdefs")]
    modules = [(getattr(variables, module, None), name) for module, name in places]
    return [(module, name) for module, name in modules if hasattr(module, name)]


def evaluate(source: Any, scope: dict[str, Any], helpers: dict[str, Any], cache: dict[Any, Any]) -> Any:
    if hasattr(source, "get_value"):
        return source.get_value(scope, helpers, cache)
    return eval(source.name, scope, helpers)


@contextlib.contextmanager
def overridden(entry: Any, value: bool) -> Iterator[None]:
    """Override a config entry, and afterwards leave no trace, which `config.patch` does."""
    before = entry.user_override
    if hasattr(before, "reset"):
        token = before.set(value)
        try:
            yield
        finally:
            before.reset(token)
    else:
        entry.user_override = value
        try:
            yield
        finally:
            entry.user_override = before
