"""Lets generated code run without Inductor's lowerings, which it imports only to reach `torch.mm` and such.

It calls those as attributes of `extern_kernels`. An entry lists what each one was, and a loaded copy of the
code imports the object below instead.
"""

import functools
import importlib
import re
import sys
import types
from typing import Any

import torch

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches, target_of
from tripguard._dynamo.saving import late_imports

_IMPORT = "from {} import extern_kernels\n"
_COMMENT = re.compile(r"^ *#.*", re.MULTILINE)
_OPERATOR = re.compile(r"(?:\btorch\.ops\.|(?<![\w.])(?=aten\.|inductor_ops\.|_quantized\.))(\w+(?:\.\w+)+)")


class _Namespace:
    pass


extern_kernels = _Namespace()


def used_by(generated: str) -> dict[str, str] | None:
    """For each attribute, the name of the function in `torch`. None unless all are such functions."""
    real = vars(target_of(manifest.EXTERN_KERNELS))
    used = {it: real.get(it) for it in re.findall(r"\bextern_kernels\.(\w+)", generated)}
    names = {name: it.__name__ for name, it in used.items() if type(it) is types.BuiltinFunctionType}
    return (
        names
        if all(name in names and getattr(torch, names[name], None) is used[name] for name in used)
        else None
    )


def _has_its_operators(generated: str) -> bool:
    """Importing Inductor defines some."""
    try:
        for path in set(_OPERATOR.findall(_COMMENT.sub("", generated))):
            functools.reduce(getattr, path.replace("inductor_ops.", "inductor.").split("."), torch.ops)
    except AttributeError:
        return False
    return True


def lighten(code: Any, used: dict[str, str] | None) -> None:
    """Edit Inductor's result, if it can do without the compiler. Otherwise import that."""
    from torch._inductor.codecache import code_hash

    stock = manifest.EXTERN_KERNELS.owner_path
    if used is None or stock in sys.modules or not _has_its_operators(code.source_code):
        late_imports.import_the_compiler()
        return
    importlib.import_module("torch._inductor.debug")  # each call reads a flag there
    vars(extern_kernels).update({name: getattr(torch, it) for name, it in used.items()})
    code.source_code = code.source_code.replace(_IMPORT.format(stock), _IMPORT.format(__name__), 1)
    code.cache_key = code_hash(code.source_code)  # stock processes may share the folder of its file


def _follow_the_real_one() -> None:
    """From now on, whoever replaces a function there does so for loaded code too."""
    extern_kernels.__dict__ = vars(target_of(manifest.EXTERN_KERNELS))


def install(patches: Patches) -> None:
    late_imports.once_imported(patches, manifest.EXTERN_KERNELS, _follow_the_real_one)
