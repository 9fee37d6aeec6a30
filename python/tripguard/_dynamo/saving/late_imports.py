"""Most of Inductor takes a second to import, and a load needs none of it. It is patched only if it comes."""

import builtins
import functools
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

from torch._inductor import config

from tripguard._dynamo.hooks import manifest, survey
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.hooks.rows import Hook
from tripguard._warnings import warn_once


class _Finder:
    """Has the other finders find a module, and calls a function once that module has run."""

    def __init__(self, name: str, then: Callable[[], object]) -> None:
        self._name, self._then = name, then

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name != self._name or self not in sys.meta_path:
            return None
        others: list[Any] = sys.meta_path[sys.meta_path.index(self) + 1 :]
        if spec := next(filter(None, (it.find_spec(name, path, target) for it in others)), None):
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, original: Callable[[Any], object], module: Any) -> None:
        original(module)
        if module.__name__ == self._name and self in sys.meta_path:
            self._then()

    def remove(self) -> None:
        sys.meta_path[:] = [it for it in sys.meta_path if it is not self]


def once_imported(patches: Patches, hook: Hook, use: Callable[[], object]) -> None:
    """Call `use` as soon as the module of this late row is there."""

    def checked() -> None:
        if problem := hook.problem(survey.release(), trusting=True):
            warn_once(f"Tripguard's cache cannot follow all that Inductor builds: {problem}.")
        else:
            use()

    if (name := hook.owner_path.partition(":")[0]) in sys.modules:
        checked()
    else:
        sys.meta_path.insert(0, finder := _Finder(name, checked))
        patches.on_undo(finder.remove)


def has_the_compiler() -> bool:
    return manifest.CODE_GENERATED.owner_path in sys.modules


def import_the_compiler() -> None:
    importlib.import_module(manifest.CODE_GENERATED.owner_path)


def _config_of(original: Any, backend: Any) -> Any:
    """`torch.compile` imports the compiler at once, only to take a copy of its config."""
    if has_the_compiler() or not backend.config.keys() <= config._config.keys():
        return original(backend)
    with config.patch(backend.config):
        uncopied = {it: getattr(config, it) for it in config._save_config_ignore}  # such as custom passes
        return config._get_dict(ignored_keys=list(uncopied)) | uncopied


def _import_no_lowering(name: str, scope: Any, variables: Any, names: Any, level: int) -> Any:
    if (name, level, names) == ("graph", 1, ("GraphLowering",)):
        return types.SimpleNamespace(GraphLowering=types.SimpleNamespace(save_output_code=None))
    return __import__(name, scope, variables, names, level)


def _finishing(original: Any, *arguments: Any) -> Any:
    """It imports all lowerings only to look for a test's callback, which nobody can have set without them."""
    if "torch._inductor.graph" in sys.modules or original.__closure__:
        return original(*arguments)
    scope = original.__globals__ | {"__builtins__": vars(builtins) | {"__import__": _import_no_lowering}}
    return types.FunctionType(original.__code__, scope)(*arguments)


def _submodule(package: str, name: str) -> Any:
    """A program may count on `torch.compile` to have imported, say, `torch._inductor.lowering`."""
    full = f"{package}.{name}"
    if not name.isidentifier() or (full not in sys.modules and importlib.util.find_spec(full) is None):
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    is_an_import = sys._getframe(1).f_globals.get("__name__") in ("importlib._bootstrap", "_frozen_importlib")
    if full not in sys.modules and not is_an_import:
        import_the_compiler()  # for the modules within this one
    return importlib.import_module(full)


def install(patches: Patches) -> None:
    if not has_the_compiler():
        patches.on_undo((meanwhile := Patches(patches.feature)).undo)
        for hook in manifest.INDUCTOR_PACKAGES:
            meanwhile.set(hook, functools.partial(_submodule, hook.owner_path))
        once_imported(patches, manifest.CODE_GENERATED, meanwhile.undo)
    patches.around(manifest.RESULT_FINISHED, _finishing)
    patches.around(manifest.CONFIG_ASKED, _config_of)
