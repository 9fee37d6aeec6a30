"""What affects a compile and is read by no guard: versions, configs, the backend and the hardware."""

import base64
import functools
import hashlib
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch._dynamo import convert_frame, utils
from torch.nn.parallel import DistributedDataParallel
from torch.utils._triton import has_triton_package

import tripguard
from tripguard import _core
from tripguard._dynamo import configs, extensions, inductor
from tripguard._dynamo.saving import archives, descriptions, ranks
from tripguard._dynamo.saving.errors import NotSaveable
from tripguard._objects.fingerprints import digest

_PLAIN = (bool, int, float, type(None))


def _backend_name(backend: Any) -> str:
    if name := configs.backend_name(backend):
        return name
    raise NotSaveable("only the backends inductor, aot_eager and eager can be saved", "Use one of those")


def hashed(text: str) -> str:
    """What is stored in place of a text that may be a secret."""
    return digest(text)[:16]


def _text(name: str, value: Any, *, may_be_a_pass: bool = True) -> str:
    """A setting's value as text. All but numbers and flags are hashed: they may come from the environment."""
    if type(value) in _PLAIN:
        return repr(value)
    if type(value) is not str:
        value = descriptions.contents(_pass_names(name, value) if may_be_a_pass else value)
    return f"#{hashed(value)}"


def _pass_names(name: str, value: Any) -> object:
    """Replace each custom pass by its `uuid()`, as Inductor does. One that has none raises NotSaveable."""
    if type(value) in (list, tuple):
        return [_pass_names(name, it) for it in value]
    if not configs.is_custom_pass(value):
        return value
    if (uuid := configs.uuid_of(value)) is None:
        raise NotSaveable(
            f"{name} holds code of your own that has no uuid()", "Give it one, as Inductor's own cache asks"
        )
    return uuid


def _sources(package: str) -> Iterator[os.DirEntry[str]]:
    for entry in sorted(os.scandir(package), key=lambda it: it.name):
        if entry.name.endswith(".py"):
            yield entry
        elif entry.name not in ("__pycache__", "include") and entry.is_dir():
            yield from _sources(entry.path)


def _contents(path: Any) -> str:
    """As the RECORD of an installed package has it."""
    with open(path, "rb") as file:
        return base64.urlsafe_b64encode(hashlib.sha256(file.read()).digest()).decode().rstrip("=")


def _own_version() -> str:
    """Checkouts of one version may differ, in their Python or in their engine."""
    files = (*_sources(tripguard.__path__[0]), _core.__file__)
    return f"{tripguard.__version__} #{digest(list(map(_contents, files)))[:16]}"


def _edits_to(package: str) -> list[str]:
    """The contents of the sources that are not as they were installed. Reading all would take too long."""
    record = next(Path(package).parent.glob(f"{Path(package).name}-*.dist-info/RECORD"), None)
    installed = record.stat().st_mtime if record else 0
    later = [_contents(it) for it in _sources(package) if it.stat().st_mtime > installed]
    listed = set(re.findall(r"sha256=([^,]+)", record.read_text())) if later and record else ()
    return [it for it in later if it not in listed]


@functools.cache
def _installation() -> dict[str, str]:
    features: dict[str, object] = getattr(torch.cpu, "get_capabilities", dict)()
    flags = sorted(name for name, it in features.items() if it is True)
    vectors = torch.backends.cpu.get_cpu_capability()
    return {
        "the cache's format": str(archives.FORMAT),
        "Tripguard's version": _own_version(),
        "Python's version": f"{platform.python_version()} {sys.implementation.cache_tag}",
        "PyTorch's version": f"{torch.__version__} {torch.version.git_version[:8]}",
        "PyTorch's source": f"#{digest(_edits_to(torch.__path__[0]))[:16]}",
        "NumPy's version": getattr(utils.np, "__version__", "none"),
        "the processor": f"{platform.machine()} {vectors} #{digest(flags)[:8]}",
    }


def _devices() -> Iterator[tuple[str, str]]:
    for kind in ("cuda", "xpu"):
        if (module := getattr(torch, kind)).is_available():
            names = [module.get_device_name(it) for it in range(module.device_count())]
            yield f"the {kind} devices", f"{names} {module.get_device_capability()}"
            if not ranks.may_change_device():
                yield f"the current {kind} device", str(module.current_device())
            yield "Triton's version", sys.modules["triton"].__version__ if has_triton_package() else "none"
    if module := DistributedDataParallel._get_active_ddp_module():
        yield "DDP's buckets", f"{module.bucket_bytes_cap} #{digest(sorted(module.parameters_to_ignore))[:8]}"


def _of_other_devices() -> Iterator[tuple[str, str]]:
    """What a plugin has registered with Inductor for a device. None can have before that module's import."""
    if common := sys.modules.get("torch._inductor.codegen.common"):
        for device, custom in common.custom_backend_passes.items():
            if custom:
                yield (name := f"Inductor's pass for {device}"), _text(name, custom)
        for device, config in common.custom_backend_codegen_configs.items():
            if config:
                yield (name := f"Inductor's config for {device}"), _text(name, config.save_config_portable())


def replaced_kernels() -> str:
    """A digest of what others have registered for PyTorch's own operators. Empty if there is nothing."""
    described = []
    for name, rule in sorted(extensions.rules_in_python().items()):
        try:
            described.append((name, descriptions.contents(rule)))
        except NotSaveable as error:
            reason = f"{error}, through the rule for {name}"
            raise NotSaveable(reason, "Give py_impl a function that holds no such object") from error
    return extensions.overrides() + (digest(described) if described else "")


def of_compile(callback: Any, backend: Any) -> dict[str, str]:
    """The name and value of each setting, in words for the user."""
    found = {**_installation(), **dict(_devices()), "the backend": _backend_name(backend)}
    found["fullgraph"] = str(isinstance(callback._torchdynamo_orig_backend, convert_frame.ConvertFrameAssert))
    found["override_cudagraphs"] = str(utils._get_cudagraph_override())
    found["the kernels that replace PyTorch's"] = f"#{replaced_kernels()}"
    found["error_on_graph_break"] = str(utils._get_error_on_graph_break())
    if found["the backend"] == "inductor" and inductor.freezes(backend):
        raise NotSaveable("Inductor's freezing compiles in the values of its parameters", "Turn freezing off")
    options = inductor.options_of(backend) or {}
    for is_cpp in (False, True):  # the guards of a saved entry read one of these
        inductor.watch(options, is_cpp=is_cpp)
    for name, value in options.items():
        found[f"the option {name}"] = _text(f"the option {name}", value)
    for name, entry, may_be_a_pass in configs.entries():
        found[name] = _text(name, configs.value_of(entry), may_be_a_pass=may_be_a_pass)
    return found | dict(_of_other_devices())


def differences(old: dict[str, str], new: dict[str, str]) -> list[str]:
    pairs = ((name, old.get(name, "unset"), new.get(name, "unset")) for name in old | new)
    return [
        f"{name} has changed" if "#" in (before[0], after[0]) else f"{name}: {before} -> {after}"
        for name, before, after in pairs
        if before != after
    ]
