"""The source files and shared libraries that had a part in an entry. It loads only if each is unchanged.

This is the first of two nets, and catches an edit whatever its effect. `descriptions` is the second, and
catches what differs with no edit. PyTorch, NumPy and the standard library go by their versions instead.
"""

import ast
import functools
import os
import sys
import time
import types
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tripguard._dynamo.saving.errors import NotSaveable, Rejected
from tripguard._dynamo.saving.writing import Call, Writer
from tripguard._dynamo.untraced.outside import file_contents
from tripguard._objects import owners
from tripguard._objects.fingerprints import digest
from tripguard._objects.lookups import instance_dict, mro


class _ImportClock:
    """A finder that finds nothing, and notes when each module was last imported.

    A file that has been edited since then no longer shows what this process runs.
    """

    def __init__(self) -> None:
        self.times: dict[str, int] = {}

    def find_spec(self, name: str, _path: object = None, reloaded: object = None) -> None:
        if name not in sys.modules or reloaded is not None:
            self.times[name] = time.time_ns()


_clock = _ImportClock()


def start_clock() -> None:
    """Modules that are imported by now count as imported now."""
    _clock.times = dict.fromkeys(sys.modules, time.time_ns()) | _clock.times
    sys.meta_path.insert(0, _clock)


def stop_clock() -> None:
    sys.meta_path[:] = [it for it in sys.meta_path if it is not _clock]


def _namespaces_behind(value: Any) -> Iterator[Any]:
    """The globals of each module that has defined this object, or a base of it."""
    kind = type(value)
    if kind is dict:
        yield value
    elif issubclass(kind, types.ModuleType):
        yield instance_dict(value)
    elif kind is types.FunctionType:
        yield value.__globals__
    elif kind is types.MethodType:
        yield from _namespaces_behind(value.__func__)
    elif kind is types.BuiltinFunctionType or issubclass(kind, type):
        for part in mro(value) if issubclass(kind, type) else [value]:
            module = str(part.__module__)
            while module and "__file__" not in instance_dict(sys.modules.get(module)):
                module = module.rpartition(".")[0]  # an extension's submodule has no file of its own
            yield instance_dict(sys.modules.get(module))


@functools.lru_cache(maxsize=1024)
def _meaning(path: str, contents: str) -> str:
    """A digest of a source file less its comments and layout. For any other file, that of its `contents`."""
    if not path.endswith(".py"):
        return contents
    with warnings.catch_warnings(action="ignore"):  # the import has given them
        try:
            return digest(ast.dump(ast.parse(Path(path).read_bytes())))
        except (SyntaxError, ValueError, RecursionError):
            return contents


def _contents(namespace: Any) -> str | None:
    """A digest of the module's file. None if that has been written since the import."""
    try:
        imported = _clock.times.get(namespace.get("__name__"), float("inf"))
        is_edited = os.stat(namespace["__file__"]).st_ctime_ns > imported
        return None if is_edited else file_contents(namespace["__file__"])
    except (OSError, KeyError, TypeError):  # as for a program that is read from the standard input
        return "no file"


def _same_file(found: Any, name: str, contents: str, meaning: str | None) -> None:
    """`found` is the module's name, or else its globals."""
    if type(found) is str and found not in sys.modules:
        raise Rejected(f"the module {found} has not been imported")
    namespace = instance_dict(sys.modules[found]) if type(found) is str else found
    if (now := _contents(namespace)) is None:
        raise Rejected(f"{name} has been edited since it was imported")
    if now != contents and (now == "no file" or _meaning(namespace["__file__"], now) != meaning):
        raise Rejected(f"{name} has changed")


def checks(values: Iterable[object], writer: Writer, began: int) -> Iterator[Call]:
    """A check for each file behind these objects. `began` is the time of the miss, in nanoseconds."""
    namespaces = {id(it): it for value in values for it in _namespaces_behind(value) if it}
    for namespace in namespaces.values():
        module, path = dict.get(namespace, "__name__"), dict.get(namespace, "__file__")
        if type(module) is not str or type(path) is not str or "__spec__" not in namespace:
            continue
        if (owner := owners.of_namespace(namespace)) not in owners.USERS:
            continue
        name, is_imported = os.path.basename(path), instance_dict(sys.modules.get(module)) is namespace
        if (contents := _contents(namespace)) is None:
            raise NotSaveable(f"{name} has been edited since it was imported", "The next run will save it")
        if is_imported and _clock.times.get(module, 0) > began:
            remedy = f"Import {module} before the first call"
            raise NotSaveable(f"it imports {module}, and loading an entry imports nothing", remedy)
        # Parsing is slow, and nobody edits the comments of an installed package.
        meaning = _meaning(path, contents) if owner is owners.Owner.PROGRAM else None
        if is_imported or writer.locations.find(namespace):
            yield Call(
                _same_file, module if is_imported else writer.reference(namespace), name, contents, meaning
            )
        else:
            yield Call(_same_file, {"__file__": path}, name, contents, meaning)
