"""Puts the native call path (`src/dispatch/wrapper.h`) in place of PyTorch's Python wrappers."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo import config, eval_frame, exc, trace_rules
from torch.fx import _symbolic_trace
from torch.nn.modules import module as modules

from tripguard import _core
from tripguard._dynamo import entries, support, trampolines
from tripguard._dynamo.fingerprints import inner_code, is_known
from tripguard._dynamo.patches import Patches

_COMPILE_WRAPPER = inner_code(eval_frame._TorchDynamoContext.__call__, "compile_wrapper")
_DISABLE_WRAPPER = inner_code(eval_frame.DisableContext.__call__, "_fn")
_OWN_WRAPPER = inner_code(trampolines.for_compiled_function, "compile_wrapper")

# These came after PyTorch 2.10.
_COUNTS_FRAMES = hasattr(frame_hooks, "set_fullgraph_compiled_frame_count")
_debugger = getattr(frame_hooks, "get_bytecode_debugger_callback", lambda: None)


def _setter(name: str) -> Callable[[Any], object]:
    """For a setting that this PyTorch lacks, a C function that says it was -1, which means none."""
    return getattr(frame_hooks, name, functools.partial(min, -1))


def _resolve(code: types.CodeType, callback: object, region: int) -> _core.Cache | None:
    """The entries that a direct call may choose among, unless PyTorch's lookup would see others too."""
    if frame_hooks._debug_get_precompile_entries(code) or _debugger():
        return None
    rivals = entries.rivals(code, entries.innermost_backend(callback), region)
    takeovers = [entries.takeover_of(entry.guard_manager) for entry in rivals]
    caches = {it.cache if it and not it.needs_stock_lookup else None for it in takeovers}
    return caches.pop() if len(caches) == 1 else None


def _on_error(error: BaseException) -> BaseException:
    """Dynamo's own errors reach the user without the compiler's frames."""
    if isinstance(error, exc.Unsupported | exc.UncapturedHigherOrderOpError | exc.UserError):
        if not config.verbose:
            cause: BaseException | None = error
            while cause is not None:
                cause = cause.with_traceback(None).__cause__
            error.__suppress_context__ = True
    elif isinstance(error, exc.ShortenTraceback):
        error = error.remove_dynamo_frames()
        error.__cause__ = None
    return error


def _tracing_alarms() -> list[tuple[object, str]]:
    fx_state = getattr(_symbolic_trace, "_is_fx_tracing_tls", None)
    alarms: list[tuple[object, str]] = [
        (vars(torch.compiler), "_is_exporting_flag"),
        (torch._guards._TLS, "tracing_context"),
        (vars(_symbolic_trace), "_is_fx_tracing_flag") if fx_state is None else (fx_state, "flag"),
    ]
    if hasattr(eval_frame, "_force_eager_nested_compile"):
        alarms.append((eval_frame._force_eager_nested_compile, "depth"))
    return alarms


def _connect_host(*, knows_disable: bool, knows_modules: bool) -> None:
    hook_kinds = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
    hook_details = ("forward_hooks_always_called", "forward_hooks_with_kwargs")
    _core.connect_host(
        restores_keys=support.torch_version() >= (2, 13),
        set_eval_frame=frame_hooks.set_eval_frame,
        set_skip_guards=frame_hooks.set_skip_guard_eval_unsafe,
        set_region=_setter("set_eval_frame_isolate_recompiles_id"),
        set_frame_count=_setter("set_fullgraph_compiled_frame_count"),
        set_nested_error=_setter("set_fullgraph_error_on_nested_compile"),
        wants_nested_error=lambda: config.error_on_dynamo_callback_in_fullgraph_compiled_code,
        is_jit_tracing=torch._C._is_tracing,
        layer_depth=torch._C._functorch.get_dynamic_layer_stack_depth,
        pop_layers=torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth,
        resolve=_resolve,
        on_error=_on_error,
        namespace_of_wrappers=vars(eval_frame),
        disable_code=_DISABLE_WRAPPER if knows_disable else None,
        wrapper_code=_OWN_WRAPPER,
        module_class=torch.nn.Module,
        module_call=torch.nn.Module._wrapped_call_impl if knows_modules else None,
        module_call_impl=torch.nn.Module._call_impl if knows_modules else None,
        tracing=_tracing_alarms(),
        profiling=[(vars(torch.autograd.profiler), "_is_profiler_enabled")],
        global_hooks=[(vars(modules), f"_global_{name}") for name in (*hook_kinds, *hook_details)],
    )


def _replace(context: Any, stock: Any, *, known: bool) -> Any:
    if getattr(stock, "__code__", None) is not _COMPILE_WRAPPER or context.export:
        return stock
    is_ordinary = known and callable(context.callback) and context.error_on_graph_break is None
    native = _core.wrapper(
        stock,
        stock._torchdynamo_orig_callable,
        context.callback if is_ordinary else None,
        context.enter_exit_hooks,
        getattr(context, "_isolate_recompiles_id", -1),
        _COUNTS_FRAMES and bool(getattr(context, "fullgraph", False)),
    )
    wrapper: Any = functools.update_wrapper(trampolines.for_compiled_function(native), stock)
    wrapper.__wrapped__ = stock.__wrapped__
    wrapper._torchdynamo_wrapper_id = id(wrapper)
    return wrapper


def _with_native_wrapper(original: Callable[[Any, Any], Any], *, known: bool) -> Callable[[Any, Any], Any]:
    @functools.wraps(original)
    def __call__(context: Any, fn: Any) -> Any:
        return _replace(context, original(context, fn), known=known)

    return __call__


@functools.cache
def _hide_from_dynamo() -> None:
    """For good, since wrappers outlive `disable()`.

    Compiled code can reach any of Tripguard's patches, say by calling `torch.compile` itself, as compiled
    autograd does. Dynamo skips PyTorch's own frames there, and so must skip ours.
    """
    for package in ("tripguard._dynamo", "tripguard._engine"):
        trace_rules.add(package)
    eval_frame.skip_code(_OWN_WRAPPER)
    eval_frame.skip_code(inner_code(trampolines.for_wrapper_module, "__call__"))


def install(patches: Patches) -> None:
    _hide_from_dynamo()
    module, wrapper_module = torch.nn.Module, eval_frame.OptimizedModule
    stance = eval_frame._callback_from_stance
    sets_directly = eval_frame._maybe_set_eval_frame is frame_hooks.set_eval_frame
    knows_wrapper = is_known(
        "compile wrapper", _COMPILE_WRAPPER, stance, _symbolic_trace.is_fx_symbolic_tracing
    )
    knows_disable = is_known("disable wrapper", _DISABLE_WRAPPER, stance)
    knows_modules = is_known("module call", module._wrapped_call_impl, module._call_impl)
    _connect_host(knows_disable=knows_disable and sets_directly, knows_modules=knows_modules)

    known = knows_wrapper and sets_directly
    patches.wrap(
        eval_frame._TorchDynamoContext, "__call__", functools.partial(_with_native_wrapper, known=known)
    )
    flag_setter = getattr(eval_frame._set_in_optimized_module, "__wrapped__", None)
    parts = wrapper_module.__call__, flag_setter, modules._has_any_global_hook
    if is_known("wrapper module call", *parts) and knows_modules:
        native = _core.wrapper_module_call(wrapper_module, wrapper_module.__call__)
        call = functools.update_wrapper(trampolines.for_wrapper_module(native), wrapper_module.__call__)
        patches.set(wrapper_module, "__call__", call)
