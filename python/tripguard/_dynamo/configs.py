"""The settings of a compile: its backend, and PyTorch's configs."""

import contextvars
import functools
import importlib
import types
from typing import Any

import torch
from torch._dynamo.backends import debugging
from torch._dynamo.backends import inductor as inductor_backend
from torch.utils._config_module import _UNSET_SENTINEL

from tripguard._objects import owners

# PyTorch's configs, and of each the settings that do not change the code. Those say where files go, what is
# logged, and how often or where PyTorch compiles. Any other setting counts, also one of a later release.
IGNORED = {
    "torch._dynamo.config": """accumulated_recompile_limit automatic_dynamic_local_pgo
        automatic_dynamic_remote_pgo base_dir debug_dir_root error_on_recompile fail_on_recompile_limit_hit
        log_compilation_metrics log_file_name log_graph_in_out_metadata recompile_limit verbose""",
    "torch._inductor.config": """aot_inductor.output_path autoheuristic_log_path autotune_remote_cache
        bundled_autotune_remote_cache compile_threads cutlass.cutlass_dir fx_graph_remote_cache
        global_cache_dir log_tlparse quiesce_async_compile_pool quiesce_async_compile_time rocm.ck_dir
        trace.debug_dir trace.debug_log trace.enabled trace.info_log triton.proton_output_dir verbose_progress
        worker_log_path worker_start_method worker_suppress_logging""",
    "torch._inductor.config_comms": "",
    "torch._functorch.config": "memory_budget_pareto_dir",
    "torch.compiler.config": "job_id",
    "torch.distributed.config": "",
    "torch.fx.experimental._config": "",
}


def backend_name(backend: Any) -> str | None:
    """The name of a known backend. None for any other: it could change, or do more than compile."""
    if type(backend) is torch._TorchCompileInductorWrapper:
        return "inductor"
    function = backend.compiler_fn if type(backend) is torch._TorchCompileWrapper else backend
    if function in (debugging.eager, debugging.aot_eager) and not getattr(backend, "kwargs", None):
        return str(function.__name__)
    return "inductor" if function is inductor_backend.inductor else None


def is_custom_pass(value: Any) -> bool:
    """Whether a setting's value is code of the user's."""
    return not isinstance(value, type) and owners.is_users(
        (value if callable(value) else type(value)).__module__
    )


def uuid_of(custom_pass: Any) -> object:
    """What Inductor's own cache knows a pass by. None if it has nothing."""
    return None if type(custom_pass) is types.FunctionType else getattr(custom_pass, "uuid", lambda: None)()


def value_of(entry: Any) -> object:
    """A config entry's value. This is quicker than the attribute, and does not warn if it is deprecated."""
    override = entry.user_override
    override = override.get() if type(override) is contextvars.ContextVar else override
    for value in (entry.env_value_force, override, entry.env_value_default):
        if value is not _UNSET_SENTINEL:
            return value
    return entry.default


@functools.cache
def entries() -> list[tuple[str, Any, bool]]:
    """Each setting's name and entry, and whether it may hold a custom pass."""
    found = []
    for path, left_out in IGNORED.items():
        module, ignored = importlib.import_module(path), left_out.split()
        for name, entry in module._config.items():
            if entry.alias is None and name not in ignored:
                found.append((f"{path}.{name}", entry, module is not torch._dynamo.config))
    return found
