"""Keeps in an entry the best config of each Triton kernel, so that it is not tuned again where Inductor's
folder is new. Inductor tunes a kernel when it first runs, so most are added to the entry's file later.

Tuning may end at a config that the compile never had. Then its binary is kept too.
"""

import ast
import contextlib
import os
import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from torch._inductor import triton_bundler
from torch._inductor.runtime import runtime_utils
from torch._inductor.runtime.autotune_cache import AutotuneCache
from torch._inductor.runtime.cache_dir_utils import cache_dir, triton_cache_dir
from torch._inductor.triton_bundler import TritonBundler

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.saving import frozen, late_imports, ranks
from tripguard._dynamo.saving.archives import Blob

_KERNEL_FILE = re.compile(r"^# kernel path: (.+)$", re.MULTILINE)
# A kernel of the user's has no such comment. It names its own file, or is given as text.
_OWN_FILE = re.compile(r"filename=os\.path\.join\(cache_dir\(\), '(\w+)', '(\w+\.py)'\)")
_AS_TEXT = re.compile(
    r"^# Original path: .*\n.*async_compile\.triton\('\w+', ('''(?s:.*?)'''),", re.MULTILINE
)
_keepers: dict[Path, list[tuple[str, Callable[[str, bytes], object]]]] = {}
"""By the file of a result: the kernel's name, and what adds a part to an entry. It may be tuned twice."""
_unbundled: dict[Path, dict[object, tuple[str, Any]]] = {}
"""By that file, and by config: the folder and the device of each binary that Inductor's record lacks."""


def _moved(kernel_file: str) -> str:
    """Where this process's Inductor has the file."""
    return os.path.join(cache_dir(), *Path(kernel_file).parts[-2:])


def _kernel_files(generated: str) -> Iterator[str]:
    from torch._inductor.codecache import code_hash, get_path

    yield from _KERNEL_FILE.findall(generated)
    yield from map("/".join, _OWN_FILE.findall(generated))
    yield from (
        get_path(code_hash(ast.literal_eval(it).strip()), "py")[2] for it in _AS_TEXT.findall(generated)
    )


def _result_file(kernel_file: str) -> Path:
    return Path(AutotuneCache.create({}, _moved(kernel_file), "").local_cache[1])


def _result_files(generated: str) -> dict[str, Path]:
    return {os.path.basename(it): _result_file(it) for it in _kernel_files(generated)}


def _bundled(name: str, device: Any) -> Any:
    """Triton's folder for one binary, as Inductor's records have those."""
    folder, files = Path(triton_cache_dir(device), name), []
    for file in filter(Path.is_file, sorted(folder.iterdir())):
        data = file.read_bytes()
        data = data.replace(bytes(folder), TritonBundler._REPLACE_BYTES) if file.suffix == ".json" else data
        files.append(triton_bundler.TritonKernelArtifact(file.name, data))
    return triton_bundler.TritonKernelArtifacts(name, device, files)


def _parts(name: str, result: Path) -> dict[str, bytes]:
    """Raises OSError if the kernel has not been tuned."""
    tuned, late = Blob(result.read_bytes()), [_bundled(*it) for it in _unbundled.get(result, {}).values()]
    return {**({f"binary of {name}": Blob(pickle.dumps(late))} if late else {}), f"tuning of {name}": tuned}


def collect(generated: str, keep_later: Callable[[str, bytes], object]) -> dict[str, bytes]:
    """The results so far, for the kernels of this code. Each later one is given to `keep_later`."""
    found: dict[str, bytes] = {}
    for name, path in _result_files(generated).items():
        _keepers.setdefault(path, []).append((name, keep_later))
        with contextlib.suppress(OSError):
            found |= _parts(name, path)
    return found


def restore(code: Any, results: Mapping[str, bytes], later: Mapping[str, bytes]) -> None:
    from torch._inductor.codecache import write_atomic

    for it in code._triton_bundle.static_autotuners if code._triton_bundle else ():
        it.kernel.filename = it.kernel.filename and _moved(it.kernel.filename)
    for name, path in _result_files(code.source_code).items():
        parts = later if f"tuning of {name}" in later else results
        if f"tuning of {name}" in parts and not path.exists():
            if binary := parts.get(f"binary of {name}"):
                TritonBundler.read_and_emit(triton_bundler.TritonBundle(pickle.loads(binary), []))
            write_atomic(str(path), parts[f"tuning of {name}"], make_dirs=True)


def _tuned(_result: None, cache: Any, config: Any, *_: Any, **__: Any) -> None:
    path = Path(cache.local_cache[1] if cache.local_cache else "")
    if (tried := _unbundled.pop(path, {})) and (
        best := runtime_utils.triton_config_to_hashable(config)
    ) in tried:
        _unbundled[path] = {best: tried[best]}
    for name, keep in _keepers.get(path, ()):
        with contextlib.suppress(OSError):
            for part in _parts(name, path).items():
                keep(*part)


def _forbid_a_miss(*, src: Any, cache_hit: bool, **_: Any) -> None:
    if not cache_hit:
        frozen.forbid(f"would have the Triton kernel {src.name} built, since the entry lacks its binary")


def _compiling(original: Any, kernel: Any, config: Any, **options: Any) -> Any:
    with contextlib.ExitStack() as stack:
        if frozen.function():
            from triton import knobs

            stack.enter_context(knobs.compilation.scope())
            knobs.compilation.listener = _forbid_a_miss
        result = original(kernel, config, **options)
    if TritonBundler._entries is None and kernel.filename:
        binary = (
            runtime_utils.triton_hash_to_path_key(result.kernel.hash),
            kernel.triton_meta.get("device", 0),
        )
        tried = _unbundled.setdefault(_result_file(kernel.filename), {})
        tried[runtime_utils.triton_config_to_hashable(config)] = binary
    return result


def install(patches: Patches) -> None:
    patches.after(manifest.KERNEL_TUNED, _tuned)
    patches.around(manifest.TUNING_KEY, ranks.without_the_tag)
    hook = manifest.KERNEL_COMPILED
    late_imports.once_imported(patches, hook, lambda: patches.around(hook, _compiling))
