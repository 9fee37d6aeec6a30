"""Follows each of Dynamo's attempts to trace a frame, and keeps the guards of those that fail.

After a graph break Dynamo starts again, and stops short of the call that broke. So the entry has no guard on
what caused the break, and a frame that Dynamo gives up on has no entry at all. The next process must not
inherit either once the cause is gone, so loading checks the guards of the failed attempts too.
"""

from typing import Any, NamedTuple

from torch._C._dynamo import eval_frame as frame_hooks
from torch._dynamo import convert_frame, exc
from torch._dynamo.guards import CheckFunctionManager, GuardBuilder
from torch._dynamo.types import ConvertFrameReturn

from tripguard._dynamo import assumptions, operators
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.runtime.entries import managed_entry
from tripguard._dynamo.saving import frozen, observations
from tripguard._dynamo.saving.errors import NotSaveable
from tripguard._dynamo.saving.events import log
from tripguard._dynamo.strict.framework.trace import takes_guards
from tripguard._dynamo.variants import budget


class GaveUp(NamedTuple):
    """Dynamo's decision to run a frame eagerly from now on."""

    actions: tuple[int, int]
    """For the frame, and for the frames that it calls."""
    failure: str | None
    """The kind of graph break. None if Dynamo found nothing to compile."""

    @classmethod
    def of(cls, outcome: Any, failure: str | None) -> "GaveUp":
        strategy = outcome.frame_exec_strategy
        return cls((int(strategy.cur_action), int(strategy.recursive_action)), failure)

    def outcome(self, code: Any) -> Any:
        convert_frame.input_codes.add(code)  # or `reset()` would pass over it
        strategy = frame_hooks._FrameExecStrategy(*map(frame_hooks._FrameAction, self.actions))
        return ConvertFrameReturn(frame_exec_strategy=strategy)


def _leads_somewhere(translator: Any, source: Any) -> bool:
    """Dynamo makes up some sources that it never guards. It would log a guard on one as an error."""
    try:
        source.get_value({"G": translator.f_globals, "L": translator.f_locals}, {}, {})
    except Exception as error:
        return isinstance(error, NameError)  # of a helper that only guards have
    return True


def _guard_the_calls(translator: Any, seen: observations.Observations) -> None:
    """Dynamo has no guard on a function that it skips, nor yet on an operator. Either may cause a break."""
    output = translator.output
    for source in filter(takes_guards, seen.called):
        if _leads_somewhere(translator, source):
            output.guards.add(source.make_guard(GuardBuilder.TYPE_MATCH))
    for value in seen.wrapped.values():
        if issubclass(type(value), operators.KINDS) and not operators.is_builtin(value):
            operators.registrations.setdefault(operators.name_of(value), 0)
            assumptions.of(output).operator_rules.add(operators.name_of(value))


def _guard_manager(translator: Any) -> Any:
    owner = CheckFunctionManager.__new__(CheckFunctionManager)
    try:
        owner.__init__(translator.f_code, translator.output)
    finally:  # finalisers hold it, so after an error it would keep the frame's variables alive
        owner.output_graph = None
    return owner.guard_manager


def _tracing(original: Any, translator: Any) -> None:
    seen = observations.current()
    if seen:
        seen.was_traced = True
    if seen and seen.is_frozen and not seen.may_look():
        seen.was_halted, translator.step = True, frozen.halt  # `run` has to clean up after it
        original(translator)
    if seen is None or seen.obstacles or seen.is_frozen:
        original(translator)
        return
    seen.called.clear()
    try:
        with seen.ran.watching(is_in_a_node=True):
            original(translator)
    except (exc.SpeculationRestartAnalysis, exc.Unsupported, exc.SkipFrame) as error:
        is_the_last = not isinstance(error, exc.RestartAnalysis)
        watch = assumptions.of(translator.output).scratch.watch
        if watch and watch.graph.users_frames and (watch.graph.unknown_calls or watch.graph.has_own_state()):
            reason = (
                "its untraced code counts or draws numbers before a graph break, and would run less often"
            )
            seen.obstacles.append(NotSaveable(reason, "Mend that graph break"))
        elif not budget.current_variant() and not (is_the_last and translator.one_graph):
            seen.failure = getattr(error, "gb_type", None) if isinstance(error, exc.Unsupported) else None
            # If these cannot be saved, the entry still can. Its files and its own guards keep it right.
            try:
                _guard_the_calls(translator, seen)
                parts = seen.dump_attempt(seen, managed_entry(_guard_manager(translator)))
                if is_the_last:
                    seen.last_attempt = parts
                else:
                    seen.failed_attempts.append(parts)
            except Exception as obstacle:
                log.debug("the guards of a failed attempt cannot be saved: %s", str(obstacle))
        raise


def install(patches: Patches) -> None:
    patches.around(manifest.FRAME_TRACED, _tracing)
