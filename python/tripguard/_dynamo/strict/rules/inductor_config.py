"""Inductor's config, which may change after Inductor has compiled a graph. See `inductor.texts`."""

import contextlib
import uuid
from typing import Any

import torch
from torch._guards import CompileContext, TracingContext
from torch._inductor import config
from torch.utils._config_module import _UNSET_SENTINEL

from tripguard._dynamo import inductor
from tripguard._objects.fingerprints import name_of

from ..framework import GuardCursor, Label, Patches, assume, backend_key, manifest

# Prefixes of the settings to ignore. They say what is logged, where code is cached, and who compiles it.
_NO_SAY = """trace. debug verbose_ disable_progress log_ developer_warnings warn_ comment_origin save_args
enabled_metric_tables autoheuristic_log_path autotune_num_choices_displayed max_autotune_report_choices_stats
fx_graph_ autotune_local_cache autotune_remote_cache bundle remote_ non_blocking_remote_ global_cache_dir
force_disable_caches cpp_cache_ file_lock_ compile_threads compile_worker_ worker_ torchinductor_worker_
quiesce_ precompilation_timeout_ _save_config_ _cache_config_"""
_NO_SAY_PREFIXES = tuple(_NO_SAY.split())
_tokens: dict[int, tuple[object, str]] = {}


def install(patches: Patches) -> None:
    for name in config._config:
        _assigned(None, config, name)
    patches.after(manifest.INDUCTOR_SETTING_ASSIGNED, _assigned)
    patches.before(manifest.BACKEND_CALLED, _compiling)


def _text(value: Any) -> str:
    if type(value) in (list, tuple, dict):
        return f"[{', '.join(map(_text, value.items() if type(value) is dict else value))}]"
    if (name := name_of(value)) is not None:
        return name
    with contextlib.suppress(Exception):  # Inductor knows a custom pass by its `uuid()`
        if (known := value.uuid()) is not None:
            return f"{name_of(type(value))} {known!r}"
    return _tokens.setdefault(id(value), (value, f"<{type(value).__name__} {uuid.uuid4().hex}>"))[1]


def _assigned(_result: None, module: Any, name: str, *_: object) -> None:
    entry = module._config.get(name)
    is_compiling = CompileContext.try_get() or TracingContext.try_get()  # it undoes what it assigns
    if entry is None or entry.alias or name.startswith(_NO_SAY_PREFIXES) or is_compiling:
        return
    value = entry.user_override.get() if hasattr(entry.user_override, "reset") else entry.user_override
    default = entry.default if entry.env_value_default is _UNSET_SENTINEL else entry.env_value_default
    is_default = value is _UNSET_SENTINEL or (text := _text(value)) == _text(default)
    inductor.note(name, None if is_default else text)


def _compiling(output: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    if (options := inductor.options_of(output.compiler_fn)) is None:
        return
    examples = (it.meta.get("example_value") for it in module.graph.nodes)
    is_on_cpu = all(it.is_cpu for it in examples if isinstance(it, torch.Tensor))
    is_cpp = is_on_cpu and options.get("cpu_backend", config.cpu_backend) == "cpp"
    ignored = inductor.watch(options, is_cpp=is_cpp)
    assume(Label("BACKEND_SETTING", inductor.texts["__name__"]), None, _require, ignored)
    if text := inductor.texts[ignored]:
        backend_key.add(text)


def _require(root: GuardCursor, ignored: str) -> None:
    root.require_item(inductor.texts, ignored, inductor.texts["__name__"])
