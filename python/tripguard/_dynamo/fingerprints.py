"""Proves that a function of PyTorch's is one whose work the native call path reproduces."""

import functools
import hashlib
import inspect
import types

from tripguard._stats import tally

# For each shortcut, the digests of the sources that it was written against, the oldest PyTorch first.
KNOWN: dict[str, set[str]] = {
    "compile wrapper": {"0cb988aa7eed8f52", "25f7481fd5f5493a", "eaf067575ae41517", "412560f37932b4b6"},
    "disable wrapper": {"9a706d4f9d9e5c2a", "569e5c8c08e85891", "c9c070180b63f05b", "d0f42deaed45de5a"},
    "module call": {"74cb46b50841b1c9"},
    "wrapper module call": {"e8ae2007be2e4a83", "1ff124f32ada8aeb"},
}


@functools.cache
def digest(*codes: types.CodeType) -> str:
    """Of the source, without comment lines and blank lines."""
    try:
        lines = [line.rstrip() for code in codes for line in inspect.getsourcelines(code)[0]]
    except (OSError, TypeError):
        return "no source"
    text = "\n".join(line for line in lines if line and not line.lstrip().startswith("#"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def inner_code(function: object, name: str) -> types.CodeType | None:
    """The code of the function `name` that is defined inside `function`."""
    constants = getattr(getattr(function, "__code__", None), "co_consts", ())
    return next((it for it in constants if isinstance(it, types.CodeType) and it.co_name == name), None)


def is_known(shortcut: str, *functions: object) -> bool:
    """Counts the shortcut as stepped aside if it is not."""
    codes = [getattr(function, "__code__", function) for function in functions]
    if all(isinstance(code, types.CodeType) for code in codes) and digest(*codes) in KNOWN[shortcut]:
        return True
    tally.unknown_wrappers[shortcut] += 1
    return False
