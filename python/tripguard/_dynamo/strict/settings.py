"""The settings with which PyTorch trades guards for speed."""

import contextlib
from collections.abc import Iterator

from torch._dynamo import config

from ..patches import Patches
from . import compat

_SHORTCUTS = (
    "skip_nnmodule_hook_guards",
    "skip_no_tensor_aliasing_guards_on_parameters",
    "skip_tensor_guards_with_matching_dict_tags",
    "assume_dunder_attributes_remain_unchanged",
    "skip_guards_on_constant_func_defaults",  # on by default in PyTorch 2.10 only, and read while tracing
)


def _entries() -> list[object]:
    return [config._config[name] for name in _SHORTCUTS if name in config._config]


def install(patches: Patches) -> None:
    # An assignment to the config would reach this thread only.
    for entry in _entries():
        patches.set(entry, "default", False)


@contextlib.contextmanager
def in_this_thread(strict: bool) -> Iterator[None]:
    """Decide the shortcuts while guards are built, which is when most of them are read.

    A thread may have overridden the defaults, if only by leaving a `config.patch` block.
    """
    with contextlib.ExitStack() as stack:
        for entry in _entries():
            stack.enter_context(compat.overridden(entry, not strict))
        yield
