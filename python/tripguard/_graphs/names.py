"""Finds what the program calls its tensors and modules, by a walk from the variables on the stack.

No guard rests on a name. The walk runs none of the program's code.
"""

import collections
import functools
import itertools
import types
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from tripguard import _core
from tripguard._collectors import lines
from tripguard._engine import steps
from tripguard._objects import owners

REGISTRIES = ("_parameters", "_buffers", "_modules")

_MOST_OBJECTS = 20_000
_MOST_ITEMS = 2_000  # of one container
_LEAVES = frozenset((type(None), bool, int, float, str, bytes, type, torch.dtype, torch.device))
_INSTANCE_DICT = steps.InstanceDict().native()
_GRAD = steps.Grad().native()

Named = tuple[str, Any]
Stack = list[tuple[types.FrameType, dict[str, Any]]]


def attribute(path: str, name: str) -> str:
    """`layers` and `3` give `layers[3]`."""
    if name == "_orig_mod":  # `torch.compile` passes attributes on to the module that it wraps
        return path
    if name.isdecimal():
        return f"{path}[{name}]"
    return f"{path}.{name}" if name.isidentifier() else f"{path}[{name!r}]"


def user_stack() -> Stack:
    """The frames that are not PyTorch's or ours, from the innermost, each with its variables."""
    return [it for it in _core.stack_variables() if not lines.is_machinery(it[0].f_code.co_filename)]


def _of_function(function: types.FunctionType) -> Iterator[Named]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # it is empty
            continue
    yield from zip(
        reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
    )
    if not lines.is_machinery(code.co_filename):
        yield from ((it, function.__globals__[it]) for it in code.co_names if it in function.__globals__)


def _attributes(path: str, value: object) -> Iterator[Named]:
    try:
        fields = _INSTANCE_DICT(value)
    except LookupError:
        fields = {}
    is_module = issubclass(type(value), torch.nn.Module)
    for name, it in list(fields.items()):
        if is_module and name in REGISTRIES and isinstance(it, dict):
            yield from ((attribute(path, key), part) for key, part in list(dict.items(it)))
        elif (
            type(it) not in _LEAVES and type(name) is str and (type(it) is not collections.OrderedDict or it)
        ):
            yield attribute(path, name), it
    slotted = (vars(it) for it in type(value).__mro__ if "__slots__" in vars(it))
    for name, slot in (it for namespace in slotted for it in list(namespace.items())):
        if type(slot) is types.MemberDescriptorType:
            try:
                yield attribute(path, name), slot.__get__(value)
            except AttributeError:
                continue


def _key(key: Any) -> str:
    parts = key if type(key) is tuple else (key,)
    return repr(key) if all(type(it) in _LEAVES for it in parts) else "..."


def _parts(path: str, value: Any) -> Iterable[Named]:
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return itertools.chain(
            [(f"{path}.grad", _GRAD(value))], _attributes(path, value) if kind is not torch.Tensor else ()
        )
    if issubclass(kind, dict):
        items = list(itertools.islice(dict.items(value), _MOST_ITEMS))
        return ((f"{path}[{_key(key)}]", it) for key, it in items)
    for base in (list, tuple, collections.deque):
        if issubclass(kind, base):
            members = list(itertools.islice(base.__iter__(value), _MOST_ITEMS))
            return ((f"{path}[{index}]", it) for index, it in enumerate(members))
    if kind is types.FunctionType:
        return _of_function(value)
    if kind is types.MethodType:
        return ("self", value.__self__), (path, value.__func__)
    if kind is functools.partial:
        return (path, value.func), (f"{path}.args", value.args), (f"{path}.keywords", value.keywords)
    if issubclass(kind, types.ModuleType):
        is_own = kind is types.ModuleType and owners.of_namespace(vars(value)) is owners.Owner.PROGRAM
        return _attributes(path, value) if is_own else ()
    return () if issubclass(kind, type) else _attributes(path, value)


def walk(stack: Stack, roots: Iterable[Named] = ()) -> Iterator[Named]:
    """Each tensor and module that can be reached, by its shortest path."""
    starts = [it for _, variables in stack for it in variables.items()]
    for frame, _ in stack:
        starts += ((it, frame.f_globals[it]) for it in frame.f_code.co_names if it in frame.f_globals)
    # What has no variable of its own goes by its class, but only once the nearer variables have been tried.
    pending, seen = collections.deque[Iterable[Named]]([starts]), dict[int, object]()
    while (pending or roots) and len(seen) < _MOST_OBJECTS:
        if roots and (not pending or len(seen) > _MOST_OBJECTS // 10):
            pending.appendleft(roots)
            roots = ()
        for path, value in pending.popleft():
            if type(value) not in _LEAVES and id(value) not in seen:
                seen[id(value)] = value
                if issubclass(type(value), torch.Tensor | torch.nn.Module):
                    yield path, value
                pending.append(_parts(path, value))
