"""Puts the native call path (`src/dynamo/wrapper.h`) in place of PyTorch's Python wrappers."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo import config, eval_frame, exc, mutation_guard
from torch.fx import _symbolic_trace
from torch.nn.modules import module as modules

from tripguard import _core
from tripguard._dynamo.hooks import manifest, survey
from tripguard._dynamo.hooks.attachment import Attachment
from tripguard._dynamo.hooks.patches import Patches, target_of
from tripguard._dynamo.runtime import entries, lookup_settings, trampolines


def _setter(name: str) -> Callable[[Any], object]:
    """PyTorch's setter of this name. If it has none, a C function that gives -1 (unset) as the old value."""
    return getattr(frame_hooks, name, functools.partial(min, -1))


def _nested_compile_switch() -> tuple[Callable[[Any], object], object]:
    """The setter with which `fullgraph` has frames inside its graph skipped, and the value to pass it."""
    if survey.release() == 11:
        return frame_hooks.set_eval_frame_override, frame_hooks._EvalFrameOverride.SKIP
    return _setter("set_fullgraph_error_on_nested_compile"), False


def _resolve(code: types.CodeType, callback: object, region: int) -> _core.Cache | None:
    """The entries that a direct call may choose among, unless PyTorch's lookup would see others too."""
    siblings = entries.sibling_entries(code, entries.innermost_backend(callback), region)
    if frame_hooks._debug_get_precompile_entries(code) or any(map(_has_breakpoint, siblings)):
        return None
    # Read these settings afresh: their setters are patched, but a program may hold an unpatched one.
    if lookup_settings.runs_collectives() or (len(siblings) > 1 and lookup_settings.keeps_a_fixed_order()):
        return None
    return entries.cache_of(siblings)


def _has_breakpoint(entry: Any) -> bool:
    debugger = sys.modules.get("torch._dynamo.bytecode_debugger")
    marker = getattr(debugger, "BREAKPOINT_MARKER", entry)
    return any(it is marker for it in entry.code.co_consts)


def _on_error(error: BaseException) -> BaseException:
    """Strip the compiler's frames from one of Dynamo's own errors, as stock does before the user sees it."""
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
    set_nested_error, nested_skip = _nested_compile_switch()
    _core.connect_host(
        restores_keys=survey.release() >= 13,
        set_eval_frame=frame_hooks.set_eval_frame,
        set_skip_guards=frame_hooks.set_skip_guard_eval_unsafe,
        set_region=_setter("set_eval_frame_isolate_recompiles_id"),
        set_frame_count=_setter("set_fullgraph_compiled_frame_count"),
        set_nested_error=set_nested_error,
        nested_skip=nested_skip,
        wants_nested_error=lambda: config.error_on_dynamo_callback_in_fullgraph_compiled_code,
        generation_tracker=mutation_guard.GenerationTracker,
        modes_visible=lookup_settings.sees_dispatch_modes,
        layer_depth=torch._C._functorch.get_dynamic_layer_stack_depth,
        pop_layers=torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth,
        resolve=_resolve,
        on_error=_on_error,
        namespace_of_wrappers=vars(eval_frame),
        disable_code=target_of(manifest.DISABLE_WRAPPER) if knows_disable else None,
        wrapper_code=trampolines.WRAPPER_CODE,
        module_class=torch.nn.Module,
        module_call=torch.nn.Module._wrapped_call_impl if knows_modules else None,
        module_call_impl=torch.nn.Module._call_impl if knows_modules else None,
        tracing=_tracing_alarms(),
        profiling=[(vars(torch.autograd.profiler), "_is_profiler_enabled")],
        global_hooks=[(vars(modules), f"_global_{name}") for name in (*hook_kinds, *hook_details)],
    )


class _Replacer:
    """Swaps stock's `compile_wrapper` for the native one.

    Some programs call `torch.compile` for every call, so as much as possible is worked out beforehand.
    """

    def __init__(self, attachment: Attachment) -> None:
        self._stock_code = target_of(manifest.COMPILE_WRAPPER)
        self._serves_calls = attachment.is_on("compile_wrapper")
        self._knows_fullgraph = survey.release() >= 11
        knows_hooks = attachment.is_on("enter_hooks")
        self._enter_code = knows_hooks and target_of(manifest.ENTER_HOOK)
        self._count_code = knows_hooks and target_of(manifest.CALL_COUNTED)

    def _counts_calls(self, hook: Any) -> bool:
        if getattr(hook, "__code__", None) is not self._enter_code:
            return False
        on_enter = hook.__closure__[hook.__code__.co_freevars.index("on_enter")].cell_contents
        return getattr(on_enter, "__code__", None) is self._count_code

    def __call__(self, original: Any, context: Any, fn: Any) -> Any:
        stock = original(context, fn)
        if type(stock) is not types.FunctionType or stock.__code__ is not self._stock_code or context.export:
            return stock
        is_ordinary = callable(context.callback) and context.error_on_graph_break is None
        count_hook = next(filter(self._counts_calls, context.enter_exit_hooks), None)
        native = _core.wrapper(
            stock,
            vars(stock)["_torchdynamo_orig_callable"],
            context.callback if is_ordinary and self._serves_calls else None,
            [it for it in context.enter_exit_hooks if it is not count_hook],
            count_hook,
            getattr(context, "_isolate_recompiles_id", -1),
            self._knows_fullgraph and bool(context.fullgraph),
        )
        wrapper: Any = functools.update_wrapper(trampolines.for_compiled_function(native), stock)
        wrapper.__wrapped__ = vars(stock)["__wrapped__"]
        wrapper._torchdynamo_wrapper_id = id(wrapper)
        return wrapper


def _call_modules_natively(patches: Patches) -> None:
    native = functools.partial(_core.wrapper_module_call, eval_frame.OptimizedModule)
    patches.wrap(manifest.COMPILED_MODULE_CALL, lambda stock: trampolines.for_wrapper_module(native(stock)))


def install(patches: Patches, attachment: Attachment) -> None:
    if eval_frame._maybe_set_eval_frame is not frame_hooks.set_eval_frame:
        for shortcut in ("compile_wrapper", "disable_wrapper"):
            attachment.turn_off(shortcut, "this build asks a kill switch before each call")
    _connect_host(
        knows_disable=attachment.is_on("disable_wrapper"), knows_modules=attachment.is_on("module_call")
    )
    patches.around(manifest.FUNCTION_COMPILED, _Replacer(attachment))
    attachment.attach("wrapper_module_call", _call_modules_natively)
