"""How the key of an item is spelled in a source's name, and how a class is found again from that."""

import enum
import itertools
import keyword
import math
import types
import unicodedata
import weakref

from tripguard._objects.lookups import is_importable

_serials = itertools.count()
_serial_of: "weakref.WeakKeyDictionary[type, int]" = weakref.WeakKeyDictionary()
_class_of: "weakref.WeakValueDictionary[int, type]" = weakref.WeakValueDictionary()


def is_plain_name(name: str) -> bool:
    """Whether Python reads `x.name` as this very name."""
    return name.isidentifier() and not keyword.iskeyword(name) and unicodedata.is_normalized("NFKC", name)


def loaded_member(owner: object, name: str) -> object:
    """An attribute of a module, class or enum, found without imports or user code. Raises KeyError."""
    if isinstance(owner, enum.EnumType) and name in owner.__members__:
        return owner.__members__[name]
    if isinstance(owner, type | types.ModuleType):
        return vars(owner)[name]
    raise KeyError(name)


def numbered_class(name: str, serial: int) -> type:
    """The class that `___class(name, serial)` stands for. Raises KeyError."""
    found = _class_of[serial]
    if found.__qualname__ != name:
        raise KeyError(name)
    return found


def _spell_class(kind: type) -> str:
    if is_importable(kind) and all(map(is_plain_name, kind.__qualname__.split("."))):
        return f"__load_module({kind.__module__!r}).{kind.__qualname__}"
    # A local class cannot be imported and its name is not unique, so it gets a serial number.
    if kind not in _serial_of:
        _serial_of[kind] = next(_serials)
        _class_of[_serial_of[kind]] = kind
    return f"___class({kind.__qualname__!r}, {_serial_of[kind]})"


def _spell_member(member: enum.Enum) -> str:
    kind, name = type(member), member.name
    if name in kind.__members__ and is_plain_name(name):
        return f"{_spell_class(kind)}.{name}"
    return f"{_spell_class(kind)}({spell(member.value)})"


def _spell_float(number: float) -> str:
    if math.isnan(number):
        raise ValueError("NaN cannot be a key: it is equal to nothing")
    return repr(number) if math.isfinite(number) else f"float({repr(number)!r})"


def spell(key: object) -> str:
    """The key as Python text that `parser` can read back. Raises TypeError for what cannot be a key."""
    if key is None or key is ... or type(key) in (bool, int, str, bytes):
        return repr(key)
    if type(key) is float:
        return _spell_float(key)
    if type(key) is complex:
        return f"complex({_spell_float(key.real)}, {_spell_float(key.imag)})"
    if type(key) is tuple:
        return f"({', '.join(map(spell, key))}{',' * (len(key) == 1)})"
    if type(key) is slice:
        return f"slice({spell(key.start)}, {spell(key.stop)}, {spell(key.step)})"
    if isinstance(key, enum.Enum):
        return _spell_member(key)
    if isinstance(key, type):
        return _spell_class(key)
    raise TypeError(
        "a key must be a number, string, None, slice, enum member, class, a tuple of those, or a Source, "
        f"not {type(key).__qualname__}"
    )
