"""What affects a compile and is read by no guard: versions, configs, the backend and the hardware."""

import contextvars
import functools
import importlib
import os
import platform
import re
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo import convert_frame, utils
from torch._dynamo.backends import debugging
from torch.nn.parallel import DistributedDataParallel
from torch.utils._config_module import _UNSET_SENTINEL

import tripguard
from tripguard._dynamo import inductor
from tripguard._dynamo.saving import descriptions, folder
from tripguard._dynamo.saving.errors import NotSaveable
from tripguard._objects import owners
from tripguard._objects.fingerprints import digest

_CONFIGS = ("_dynamo", "_inductor", "_functorch", "compiler", "fx.experimental")
# Settings left out of the key: where files go, what is logged, and how often or where PyTorch compiles.
_NO_SAY = re.compile(
    r"^(trace\.|log_|repro_|verbose|worker_|quiesce_|compile_threads|job_id|error_on_recompile|fail_on_)"
    r"|(_dir|_dir_root|_path|recompile_limit|cache_size_limit|remote_cache|_pgo)$"
)
_PLAIN = (bool, int, float, type(None))


def backend_name(backend: Any) -> str:
    """The name of a known backend. Any other raises NotSaveable: it could change, or do more than compile."""
    if type(backend) is torch._TorchCompileInductorWrapper:
        return "inductor"
    function = backend.compiler_fn if type(backend) is torch._TorchCompileWrapper else backend
    if function in (debugging.eager, debugging.aot_eager) and not getattr(backend, "kwargs", None):
        return str(function.__name__)
    if getattr(function, "__module__", None) == "torch._dynamo.backends.inductor":
        return "inductor"
    raise NotSaveable("only the backends inductor, aot_eager and eager can be saved")


def _value_of(entry: Any) -> object:
    """A config entry's value. This is quicker than the attribute, and does not warn if it is deprecated."""
    override = entry.user_override
    override = override.get() if type(override) is contextvars.ContextVar else override
    for value in (entry.env_value_force, override, entry.env_value_default):
        if value is not _UNSET_SENTINEL:
            return value
    return entry.default


def hashed(text: str) -> str:
    """What is stored in place of a text that may be a secret."""
    return digest(text)[:16]


def _text(name: str, value: Any) -> str:
    """A setting's value as text. All but numbers and flags are hashed: they may come from the environment."""
    if type(value) in _PLAIN:
        return repr(value)
    if type(value) is not str and "_dynamo" not in name:
        value = _pass_names(name, value)
    return f"#{digest(descriptions.contents(value))[:12]}"


def _pass_names(name: str, value: Any) -> object:
    """Replace each custom pass by its `uuid()`, as Inductor does. One that has none raises NotSaveable."""
    if type(value) in (list, tuple):
        return [_pass_names(name, it) for it in value]
    kind = type(value)
    if isinstance(value, type) or not owners.is_users(
        value.__module__ if callable(value) else kind.__module__
    ):
        return value
    if (uuid := None if kind is types.FunctionType else getattr(value, "uuid", lambda: None)()) is None:
        raise NotSaveable(f"{name} holds code of your own that has no uuid()")
    return uuid


@functools.cache
def _config_entries() -> list[tuple[str, Any]]:
    found = []
    for package in _CONFIGS:
        module = importlib.import_module(f"torch.{package}.{'_config' if 'fx' in package else 'config'}")
        entries = module._config.items()
        found += [(f"{module.__name__}.{name}", it) for name, it in entries if not _NO_SAY.search(name)]
    return [(name, it) for name, it in found if it.alias is None]


def _sizes_of_sources(package: str) -> Iterator[int]:
    for entry in sorted(os.scandir(package), key=lambda it: it.name):
        if entry.name.endswith(".py"):
            yield entry.stat().st_size
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sizes_of_sources(entry.path)


def _own_version() -> str:
    """The version and a digest of the source files' sizes: checkouts of one version may differ in guards."""
    return f"{tripguard.__version__} #{digest(list(_sizes_of_sources(tripguard.__path__[0])))[:8]}"


@functools.cache
def _installation() -> dict[str, str]:
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    flags = sorted(name for name, it in features.items() if it is True)
    vectors = torch.backends.cpu.get_cpu_capability()
    return {
        "the cache's format": str(folder.FORMAT),
        "Tripguard's version": _own_version(),
        "Python's version": f"{platform.python_version()} {sys.implementation.cache_tag}",
        "PyTorch's version": f"{torch.__version__} {torch.version.git_version[:8]}",
        "NumPy's version": getattr(utils.np, "__version__", "none"),
        "the processor": f"{platform.machine()} {vectors} #{digest(flags)[:8]}",
    }


def _devices() -> Iterator[tuple[str, str]]:
    for kind in ("cuda", "xpu"):
        if (module := getattr(torch, kind)).is_available():
            names = [module.get_device_name(it) for it in range(module.device_count())]
            yield f"the {kind} devices", f"{names} {module.get_device_capability()}"
            yield "Triton's version", getattr(sys.modules.get("triton"), "__version__", "none")
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        # Dynamo folds answers about the process group into constants.
        yield "the rank", f"{torch.distributed.get_rank()} of {torch.distributed.get_world_size()}"
        yield "the process group", str(torch.distributed.get_backend())
    if module := DistributedDataParallel._get_active_ddp_module():
        yield "DDP's buckets", f"{module.bucket_bytes_cap} #{digest(sorted(module.parameters_to_ignore))[:8]}"


def of_compile(callback: Any, backend: Any) -> dict[str, str]:
    """The name and value of each setting, in words for the user."""
    found = {**_installation(), **dict(_devices()), "the backend": backend_name(backend)}
    found["fullgraph"] = str(isinstance(callback._torchdynamo_orig_backend, convert_frame.ConvertFrameAssert))
    found["error_on_graph_break"] = str(utils._get_error_on_graph_break())
    if found["the backend"] == "inductor" and inductor.freezes(backend):
        raise NotSaveable("Inductor's freezing compiles in the values of its parameters")
    options = inductor.options_of(backend) or {}
    for is_cpp in (False, True):  # the guards of a saved entry read one of these
        inductor.watch(options, is_cpp=is_cpp)
    for name, value in options.items():
        found[f"the option {name}"] = _text(f"the option {name}", value)
    for name, entry in _config_entries():
        found[name] = _text(name, _value_of(entry))
    return found


def differences(old: dict[str, str], new: dict[str, str]) -> list[str]:
    pairs = ((name, old.get(name, "unset"), new.get(name, "unset")) for name in old | new)
    return [
        f"{name} has changed" if "#" in (before[0], after[0]) else f"{name}: {before} -> {after}"
        for name, before, after in pairs
        if before != after
    ]
