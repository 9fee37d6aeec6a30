"""One miss's visit to the cache on disk: it loads an entry that fits, or saves the one that Dynamo makes."""

import functools
import logging
import os
import sys
import types
from typing import Any

import torch
from torch._dynamo import compiled_autograd, config, convert_frame, trace_rules

from tripguard._dynamo.hooks.patches import Patches, failed_features
from tripguard._dynamo.recompiles import history, limits
from tripguard._dynamo.runtime.entries import on_reset
from tripguard._dynamo.saving import (
    attempts,
    bytecode,
    constant_results,
    files,
    frozen,
    observations,
    ranks,
    saver,
    settings,
    verification,
)
from tripguard._dynamo.saving.context import Context, DiskCache, Wording, used
from tripguard._dynamo.saving.errors import NotSaveable
from tripguard._dynamo.saving.events import MOST_REASONS, Event, log
from tripguard._dynamo.saving.loader import Loader
from tripguard._dynamo.saving.mirror import Mirror
from tripguard._dynamo.saving.observations import Observations
from tripguard._dynamo.strict import waivers
from tripguard._dynamo.strict.framework.assembly import written_code
from tripguard._dynamo.variants import budget
from tripguard._objects.fingerprints import digest
from tripguard._stats import tally

_SALT_BYTES = 16


def _converter(callback: Any) -> Any:
    """Dynamo's `ConvertFrameAssert`, which has the settings of one `torch.compile`."""
    return getattr(callback._torchdynamo_orig_backend, "_inner_convert", callback._torchdynamo_orig_backend)


def _require_saveable(code: Any, callback: Any, wording: Wording) -> None:
    """Raises NotSaveable if this compile can neither be saved nor be replaced by a saved one."""
    converter, hooks = _converter(callback), callback.hooks
    has_hook = hooks.guard_export_fn or convert_frame._bytecode_hooks
    is_relaxed = any(it.may_cover(code) for it in waivers.in_force())
    for applies, reason, remedy in (
        (
            torch.compiler.config.force_disable_caches,
            "PyTorch's caches are disabled",
            "Unset force_disable_caches",
        ),
        (wording.is_auditing(), "the job is being audited", "Run it without the audit"),
        (is_relaxed, "tripguard.relax() is in force", "Keep all of its guards"),
        (hooks.guard_filter_fn, "guard_filter_fn drops some of its guards", "Leave out that option"),
        (has_hook, "a hook wants to see its guards or bytecode", "Run it without that hook"),
        (
            converter._package or converter._export,
            "PyTorch is saving or exporting it",
            "Use one cache or the other",
        ),
        (
            compiled_autograd.in_compiled_autograd_region,
            "it is a graph of compiled autograd",
            "Turn that off",
        ),
        (history.ranks_are_in_step(), "the ranks compile in step", "Turn off compiler collectives"),
        (failed_features, "Tripguard has failed on some code", "Please report its warning"),
    ):
        if applies:
            raise NotSaveable(reason, remedy)


def _settle_config() -> None:
    """Inductor's first compile patches this setting, which leaves it marked as set by the user.

    The guards of a traced collective read that mark. So a process that only loads must have it too.
    """
    with torch.compiler.config.patch(compile_on_one_rank=torch.compiler.config.compile_on_one_rank):
        pass


class Visit:
    """It holds the frame, so it must not outlive the miss."""

    def __init__(
        self, cache: DiskCache, frame: Any, frame_state: dict[str, Any], callback: Any, backend: object
    ) -> None:
        code = written_code(frame.f_code)
        name = f"{frame.f_globals.get('__name__')}:{code.co_qualname}"
        self._context = context = Context(
            cache, frame, frame_state, backend, name, digest(name, code is frame.f_code)
        )
        self._limit = getattr(_converter(callback), "_recompile_limit", None) or config.recompile_limit
        self._loader = Loader(context, None)
        self._obstacles: list[NotSaveable] = []
        try:
            _require_saveable(code, callback, cache.wording)
            context.settings = settings.of_compile(callback, backend)
            if context.settings["the backend"] == "inductor":
                _settle_config()
            context.settings["the function's code"] = f"#{bytecode.fingerprint(frame.f_code)}"
        except Exception as error:
            self._obstacles.append(saver.obstacle_of(error))

    def load(self, variant: budget.Attempt | None) -> Any:
        """Returns Dynamo's answer to the miss, or a `GaveUp`, or None to have the frame traced."""
        if self._obstacles or (variant is None and self._is_at_the_limit()):
            return None
        self._loader = Loader(self._context, variant)
        context = self._context
        if log.isEnabledFor(logging.DEBUG):
            log.debug("%s: the key %s is made of %s", context.name, context.key[:16], context.settings)
        # Inside a compile, this thread may hold what the other process is waiting for.
        return self._loader.load(may_wait=observations.current() is None)

    def _why_it_missed(self) -> str:
        if self._obstacles:
            return f"it cannot be loaded, since {self._obstacles[0]}. {self._obstacles[0].remedy}"
        if reasons := min(filter(None, self._loader.rejected.values()), key=len, default=None):
            return f"its nearest saved entry does not fit: {'; '.join(reasons[:MOST_REASONS])}"
        if isinstance(folder := self._context.cache.folder, Mirror) and not folder.link.may_read:
            return f"the store {folder} cannot be read"
        return f"{folder} has no entry that could serve it"

    def raise_if_frozen(self) -> None:
        """Call this last: it turns the end of a forbidden trace into the user's error."""
        if self._seen.was_halted:
            context, hint = self._context, "Fill the cache with a run that makes this call"
            if context.has_a_key and (cause := context.remarks.find("unsaved")):
                hint = (
                    f"An earlier run could not save it, because of {cause}; explain() in such a run says more"
                )
            raise frozen.error(context.title, f"would be traced: {self._why_it_missed()}. {hint}.") from None

    def _is_at_the_limit(self) -> bool:
        """Whether the function is at a recompile limit. Loading then leaves the miss to Dynamo."""
        frame, state = self._context.frame, self._context.frame_state
        variants, alike = budget.variant_ids(state), len(limits.counted_entries(frame, state))
        so_far = convert_frame.FRAME_COMPILE_COUNTER.get(state.get("_id"), 0) - len(variants)
        miss = history.current.get()
        if so_far - limits.free_entries(miss) >= config.accumulated_recompile_limit:
            return True
        is_past_stocks = alike >= self._limit or so_far >= config.accumulated_recompile_limit
        return is_past_stocks and not (miss and limits.goes_past(miss, self._limit))

    def begin_compile(self) -> None:
        context, salt = self._context, self._loader.salt or os.urandom(_SALT_BYTES)
        dump_attempt = functools.partial(saver.dump_attempt, context)
        backend, globals_before = context.settings.get("the backend", ""), set(context.frame.f_globals)
        calls = constant_results.Calls(context.constant_results, is_for_a_trace=True)
        self._seen = Observations(backend, salt, dump_attempt, globals_before, self._obstacles, calls)
        seen, turn, cache = self._seen, self._loader.turn, context.cache
        log.info("%s: miss, under the key %s: %s", context.name, context.key[:16], self._why_it_missed())
        seen.is_frozen = cache.is_frozen and not self._loader.to_verify
        seen.may_look = lambda: context.has_a_key and context.remarks.find("given-up") is not None
        if not cache.folder.is_read_only:
            is_shared = ranks.are_many() or ranks.may_change_device() or isinstance(cache.folder, Mirror)
            seen.is_awaited = lambda: is_shared or bool(turn and turn.is_awaited())
        if turn:
            turn.keep(functools.partial(_is_of_use, seen.obstacles, seen.reads, ranks.collectives_so_far()))
        seen.__enter__()

    def end_compile(self, outcome: Any) -> None:
        try:
            self._end_compile(outcome)
        finally:
            self._loader.end_turn()

    def _end_compile(self, outcome: Any) -> None:
        context, seen, rejected = self._context, self._seen, self._loader.rejected
        seen.__exit__()
        if seen.is_frozen:
            seen.was_halted |= bool(outcome and outcome.guarded_code)
        elif outcome and self._loader.to_verify:
            path, saved = self._loader.to_verify
            verification.compare(saved, seen.graph, context.name, path)
            tally.loaded_entries += 1
        elif outcome and outcome.guarded_code:
            if rejected:
                context.cache.met.update(rejected)
                tally.rejected_entries += len(rejected)
                context.report(Event("rejected", min(rejected.values(), key=len)[:MOST_REASONS]))
            if not context.cache.folder.is_read_only:
                saver.save_entry(context, seen, outcome.guarded_code)
        elif outcome and not context.cache.folder.is_read_only:
            saver.save_giving_up(context, seen, outcome)


def _is_of_use(obstacles: list[NotSaveable], reads: ranks.Reads, collectives: int) -> bool:
    """Whether the waiters can still hope for this compile's entry, and are not needed for a collective."""
    return not obstacles and not reads.rank and ranks.collectives_so_far() == collectives


def _prepare_libraries(names: set[str]) -> None:
    """Dynamo sets up its support for a library such as einops when a trace first meets it. So must a load."""
    for name in names:
        trace_rules._maybe_init_lazy_module(types.SimpleNamespace(__module__=name))


def visit(
    cache: DiskCache, frame: Any, frame_state: dict[str, Any], callback: Any, backend: object
) -> Visit | None:
    """Start a visit for a miss. None for a frame that Dynamo will not compile."""
    is_passed_over = config.disable or torch._C._len_torch_dispatch_stack() > 0
    if is_passed_over or trace_rules.check(frame.f_code, frame=frame):
        return None
    if convert_frame.is_generator(frame.f_code) or not convert_frame.has_tensor_in_frame(frame):
        return None
    if pending := trace_rules._lazy_module_init.keys() & sys.modules.keys():
        convert_frame.preserve_global_state(_prepare_libraries)(pending)
    return Visit(cache, frame, frame_state, callback, backend)


def install(patches: Patches) -> None:
    observations.install(patches)
    attempts.install(patches)
    files.start_clock()
    patches.on_undo(files.stop_clock)
    on_reset.append(used.reset)
    patches.on_undo(used.reset)  # a reset while Tripguard is disabled would go unnoticed
    patches.on_undo(on_reset.clear)
