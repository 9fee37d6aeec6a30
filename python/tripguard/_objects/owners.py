"""Whose code is this? The answer goes by where its file lies, since a program may give a module any name."""

import enum
import functools
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Mapping


class Owner(enum.Enum):
    PROGRAM = enum.auto()
    PACKAGE = enum.auto()
    """An installed package that is none of those below."""
    STANDARD_LIBRARY = enum.auto()
    NUMPY = enum.auto()
    COMPILER_PART = enum.auto()
    """A package that PyTorch's compiler is built from."""
    PYTORCH = enum.auto()
    TRIPGUARD = enum.auto()


USERS = (Owner.PROGRAM, Owner.PACKAGE)
_PACKAGES = {
    "tripguard": Owner.TRIPGUARD,
    "torch": Owner.PYTORCH,
    "numpy": Owner.NUMPY,
    "typing_extensions": Owner.STANDARD_LIBRARY,
    "networkx": Owner.STANDARD_LIBRARY,  # the partitioner calls it, but so may the user
    **dict.fromkeys(("functorch", "torchgen", "triton", "sympy", "mpmath", "tqdm"), Owner.COMPILER_PART),
}


@functools.cache
def folders() -> tuple[tuple[str, Owner], ...]:
    """Path prefixes and their owners. The first that fits wins: packages may lie in the standard library."""
    found = []
    for name, owner in _PACKAGES.items():
        if (spec := importlib.util.find_spec(name)) and spec.origin:
            home = os.path.join(os.path.dirname(spec.origin), "") if spec.parent else spec.origin
            if owner is Owner.PYTORCH:  # its tests keep models and tensor subclasses there, as a user would
                found.append((os.path.join(home, "testing", ""), Owner.PACKAGE))
            found.append((home, owner))
    paths = sysconfig.get_paths()
    installed = (paths["purelib"], paths["platlib"], *site.getsitepackages(), site.getusersitepackages())
    found += [(os.path.join(it, ""), Owner.PACKAGE) for it in installed]
    standard = (paths["stdlib"], os.path.dirname(os.__file__))
    found += [(os.path.join(it, ""), Owner.STANDARD_LIBRARY) for it in standard]
    return *found, ("<frozen ", Owner.STANDARD_LIBRARY)


@functools.lru_cache(maxsize=4096)
def of_file(file: str) -> Owner:
    # An environment may borrow the packages of another.
    prefix, owner = next((it for it in folders() if file.startswith(it[0])), ("", Owner.PROGRAM))
    below = os.sep + file.removeprefix(prefix)
    is_borrowed = any(f"{os.sep}{it}-packages{os.sep}" in below for it in ("site", "dist"))
    return Owner.PACKAGE if is_borrowed and owner in (Owner.PROGRAM, Owner.STANDARD_LIBRARY) else owner


def of_namespace(namespace: Mapping[str, object]) -> Owner:
    """The owner of the module that has these globals."""
    name, file = namespace.get("__name__"), namespace.get("__file__")
    if type(name) is not str or name == "__main__":
        return Owner.PROGRAM
    if type(file) is str:
        return of_file(file)
    if name in sys.builtin_module_names:
        return Owner.STANDARD_LIBRARY
    package, _, inside = name.partition(".")  # an extension's submodule has no file of its own
    return of_module(package) if inside else Owner.PROGRAM


def of_module(name: object) -> Owner:
    """The owner of the module with this name, as a class or a function has it in `__module__`."""
    if (module := sys.modules.get(str(name))) is None:
        return of_namespace({"__name__": name})
    try:
        return of_namespace(object.__getattribute__(module, "__dict__"))  # `vars` would load a lazy module
    except AttributeError:
        return Owner.PROGRAM


def is_users(module_name: object) -> bool:
    """Whether a module is the program's own, or from an installed package that `_PACKAGES` does not list."""
    return of_module(module_name) in USERS


def of_class(kind: type) -> Owner:
    name = vars(kind).get("__module__", kind.__module__)
    # A class that `type()` or `make_dataclass` has made can name their module as its own.
    if name in ("abc", "types") and kind.__qualname__.partition(".")[0] not in vars(sys.modules[name]):
        return Owner.PROGRAM
    return of_module(name)
