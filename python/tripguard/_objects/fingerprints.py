"""Names for code and values that stay the same from one process to the next."""

import enum
import functools
import hashlib
import types

from tripguard import _core
from tripguard._objects.lookups import C_DESCRIPTORS


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:32]


def constant_text(value: object) -> str:
    """A constant as text that is the same in every process. It may be, or hold, a code object."""
    if isinstance(value, types.CodeType):
        return code_digest(value)
    if isinstance(value, tuple | frozenset | set | list):
        items = [constant_text(it) for it in value]
        is_ordered = isinstance(value, tuple | list)
        return f"{type(value).__name__}({', '.join(items if is_ordered else sorted(items))})"
    return hex(value) if type(value) is int else repr(value)  # `repr` refuses a very long int


@functools.lru_cache(maxsize=4096)
def _digest_at(code: types.CodeType, _address: int) -> str:
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    return digest(code.co_code, code.co_exceptiontable, constant_text(code.co_consts), names, counts)


def code_digest(code: types.CodeType) -> str:
    """A digest of what the code does. Its name, its file and its line numbers are left out."""
    return _digest_at(code, id(code))


def name_of(value: object) -> str | None:
    """Says which constant, code, module, class, enum member or C function this is. None for other objects."""
    kind = type(value)
    if (_core.is_constant(value) and not isinstance(value, type)) or kind is types.CodeType:
        return constant_text(value)
    if issubclass(kind, types.ModuleType):
        return f"module {vars(value).get('__name__')}"
    if isinstance(value, type):
        return f"class {value.__module__}:{value.__qualname__}"
    if issubclass(kind, enum.Enum) and isinstance(value, enum.Enum):
        return f"{name_of(kind)} {value.name} {name_of(value.value)}"
    if kind is types.BuiltinFunctionType:
        owner = getattr(value, "__self__", None)
        is_free = owner is None or isinstance(owner, types.ModuleType | type)
        is_free = is_free or "pybind11" in repr(type(owner)) or type(owner).__name__ == "PyCapsule"
        return f"builtin {value.__module__}:{value.__qualname__}" if is_free else None  # type: ignore[attr-defined]
    if kind in C_DESCRIPTORS:
        return f"{kind.__name__} {name_of(value.__objclass__)}.{value.__name__}"  # type: ignore[attr-defined]
    return None
