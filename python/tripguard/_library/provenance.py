"""Tells the program's own code from installed code, and finds the globals that a function reads."""

import dis
import functools
import os
import site
import sys
import sysconfig
import types
import weakref

_reads: "weakref.WeakKeyDictionary[types.CodeType, list[tuple[str, ...]]]" = weakref.WeakKeyDictionary()


@functools.cache
def _installed_prefixes() -> tuple[str, ...]:
    paths = sysconfig.get_paths()
    folders = [*(paths[it] for it in ("stdlib", "purelib", "platlib")), *site.getsitepackages()]
    folders += [site.getusersitepackages(), os.path.dirname(os.__file__)]
    return ("<frozen ", *(os.path.join(it, "") for it in folders))


def is_installed(namespace: dict[str, object]) -> bool:
    """Whether these are the globals of a module of the standard library or of an installed package."""
    name, file = namespace.get("__name__"), namespace.get("__file__")
    if type(name) is not str or name == "__main__":
        return False
    if type(file) is not str:
        return name.partition(".")[0] in (*sys.builtin_module_names, "torch")
    # PyTorch counts even when it is run from a checkout.
    return file.startswith(_installed_prefixes()) or name.partition(".")[0] == "torch"


def is_installed_class(kind: type) -> bool:
    name = vars(kind).get("__module__")
    home = sys.modules.get(name) if type(name) is str else None
    if not isinstance(home, types.ModuleType) or not is_installed(vars(home)):
        return False
    # A class that `type()` or `make_dataclass` has made can name their module as its own.
    return vars(home).get(kind.__qualname__.partition(".")[0]) is not None or name not in ("abc", "types")


def global_reads(code: types.CodeType) -> list[tuple[str, ...]]:
    """Each is a global's name, followed by the attributes that are read from it: `("F", "gelu")`."""
    if (known := _reads.get(code)) is not None:
        return known
    chains: list[list[str]] = []
    in_chain = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            chains.append([instruction.argval])
            in_chain = True
        elif in_chain and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            in_chain = False
    inner = (it for part in code.co_consts if isinstance(part, types.CodeType) for it in global_reads(part))
    found = _reads[code] = list(dict.fromkeys([*map(tuple, chains), *inner]))
    return found


def environment_reads(code: types.CodeType) -> list[str]:
    """If the code reads environment variables, each of its strings that could name one."""
    if not any({"environ", "getenv"}.intersection(chain[:2]) for chain in global_reads(code)):
        return []
    inner = (it for part in code.co_consts if type(part) is types.CodeType for it in environment_reads(part))
    return [*(it for it in code.co_consts if type(it) is str and it.isidentifier()), *inner]
