"""The C++ extensions of PyTorch that this process has loaded.

One may give an operator a backward formula or a composite kernel, which a backend compiles in. The dispatcher
cannot say which library a kernel came from, so all of them count.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import types
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import _decomp
from torch._library import custom_ops

from tripguard._objects import owners
from tripguard._objects.fingerprints import digest

_PYTORCHS = ("aten", "prim", "prims", "profiler", "streams", "_c10d_functional", "_c10d_functional_autograd")
_DISPATCHER = "_ZN3c1010Dispatcher13realSingletonEv"
_BUILD_ID = re.compile(rb"\x04\0\0\0\x14\0\0\0\x03\0\0\0GNU\0(.{20})", re.DOTALL)
# PyTorch's own `py_impl` rules that are not among its decompositions, by operator.
_OTHER_RULES = {
    "broadcast_tensors": "torch._refs.broadcast_tensors",
    "empty": "torch._refs.empty_out",
    "istft": "torch._refs.istft",
    "matmul": "torch._decomp.decompositions.matmul",
    "miopen_batch_norm": "torch._inductor.decomposition.miopen_batch_norm",
    "native_batch_norm": "torch._decomp.decompositions.native_batch_norm_decomposition",
    "one_hot": "torch._decomp.decompositions.one_hot",
    "stft": "torch._refs.stft",
    "tensor_split": "torch._decomp.decompositions.tensor_split_tensor_indices_or_sections_py_impl",
    "to_dense": "torch._subclasses.fake_impls.to_dense_composite_impl",
    "unsafe_chunk": "torch._decomp.decompositions.unsafe_chunk_py_impl",
    "upsample_linear1d": "torch._decomp.decompositions._upsample_linear_vec",
}
_pytorchs_rules: dict[tuple[int, int], object] = {}
"""Those found so far, by the addresses of the operator and the rule. Each load asks about all of them."""


def is_pytorchs(operator: str) -> bool:
    return operator.partition("::")[0] in _PYTORCHS


def _mapped() -> set[str]:
    with contextlib.suppress(OSError), open("/proc/self/maps") as lines:
        rows = (it.rstrip("\n").split(maxsplit=5) for it in lines if " r-xp " in it)
        return {it[-1] for it in rows if it[-1].startswith("/")}
    return set()


@functools.cache
def _contents(path: str) -> str | None:
    """What tells this build of an extension from any other. None for a library that is no extension."""
    loaded = path.removesuffix(" (deleted)")
    if owners.of_file(path) is owners.Owner.PYTORCH or loaded.endswith(".main.so"):  # Inductor's own kernels
        return None
    try:
        ctypes.CDLL(loaded, os.RTLD_NOLOAD)[_DISPATCHER]
    except (OSError, AttributeError):
        return None
    try:
        with open(path, "rb") as file:
            if found := _BUILD_ID.search(file.read(4096)):  # the linker's hash, which saves reading it all
                return found[1].hex()
            file.seek(0)
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # it has been replaced since it was loaded
        return uuid.uuid4().hex


def _all() -> str:
    found = sorted(filter(None, map(_contents, _mapped() | torch.ops.loaded_libraries)))
    return digest(found) if found else ""


def behind(operator: str) -> str:
    """A digest of the extensions that may have given this operator a kernel. Empty if none can have."""
    return "" if is_pytorchs(operator) or operator in custom_ops.OPDEFS else _all()


def _foreign_kernels(operators: Iterable[str]) -> list[str]:
    """Each of these operators' kernels that was not registered from a source file of PyTorch's."""
    built_in = os.path.commonpath(
        re.findall(r"registered at (.+\.cpp):", torch._C._dispatch_dump("aten::relu"))
    )
    own = "|".join(map(re.escape, (built_in, torch.__path__[0], os.devnull)))
    for_others = re.escape(torch.library.__file__)  # `torch.library.impl` names this as the place
    foreign = re.compile(f": registered at ({for_others}|(?!{own}))")
    dumps = ((it, torch._C._dispatch_dump(it)) for it in operators)
    lines = ((name, line) for name, dump in dumps if foreign.search(dump) for line in dump.splitlines())
    return sorted(f"{name} {line.partition(':')[0]}" for name, line in lines if foreign.search(line))


@functools.lru_cache(maxsize=1)
def _kernels_in_cpp(_libraries: str) -> list[str]:
    return _foreign_kernels(it for it in torch._C._dispatch_get_all_op_names() if it.startswith("aten::"))


def overrides() -> str:
    """A digest of the kernels that others have given to PyTorch's own operators. Empty if there are none."""
    in_python = (it.split("/") for it in list(torch.library._impls) if it.startswith("aten/"))
    found = _foreign_kernels({f"aten::{name}" for _, name, key in in_python if key != "Meta"})
    if (libraries := _all()) and (in_cpp := [it for it in _kernels_in_cpp(libraries) if it not in found]):
        found += [*in_cpp, libraries]
    return digest(found) if found else ""


def _layers(function: object) -> Iterator[object]:
    """A function, and what each of its decorators has wrapped."""
    while function is not None:
        yield function
        function = vars(function).get("__wrapped__") if type(function) is types.FunctionType else None


def _is_pytorchs_code(function: Any) -> bool:
    if type(function) is not types.FunctionType:
        return _is_aten(function)  # PyTorch takes the shapes of `add_` from `add`, and so on
    return owners.of_file(function.__code__.co_filename) is owners.Owner.PYTORCH


def _is_pytorchs_rule(operator: Any, rule: Any) -> bool:
    """Whether PyTorch has written this rule, and for this operator."""
    if _pytorchs_rules.get((id(operator), id(rule))) is rule:
        return True
    decompositions = (table.get(operator) for table in _decomp.global_decomposition_table.values())
    if not all(map(_is_pytorchs_code, _layers(rule))):
        return False
    is_listed = _OTHER_RULES.get(operator.overloadpacket.__name__) == f"{rule.__module__}.{rule.__name__}"
    if is_listed or any(it is rule for found in decompositions for it in _layers(found)):
        _pytorchs_rules[id(operator), id(rule)] = rule
        return True
    return False


def _is_aten(value: Any) -> bool:
    return type(value) is torch._ops.OpOverloadPacket and vars(torch.ops.aten).get(value.__name__) is value


def rules_in_python() -> dict[str, object]:
    """The rules that others have given to PyTorch's own operators with `py_impl`, by operator and key."""
    packets = [it for it in list(vars(torch.ops.aten).values()) if type(it) is torch._ops.OpOverloadPacket]
    overloads = (vars(it)[name] for it in packets for name in it._dir if name in vars(it))
    return {
        f"{operator} {key}": rule
        for operator in overloads
        for table in (operator.py_kernels, operator.python_key_table, operator.functorch_table)
        for key, rule in table.items()
        if not _is_pytorchs_rule(operator, rule)
    }
