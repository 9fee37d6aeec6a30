"""Follows Dynamo's attempts to trace a frame: generalises values, backs off, and looks for an equal graph."""

import functools
from typing import Any

from torch._dynamo import exc, symbolic_convert

from tripguard._dynamo import assumptions
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import PASS, Patches, report_failure
from tripguard._dynamo.recompiles import arithmetic, containers, numbers, sharing, strings
from tripguard._dynamo.recompiles.history import Attempt, Miss, current, tracing
from tripguard._dynamo.runtime import entries
from tripguard._dynamo.strict.framework.trace import takes_guards

_WRAPPERS: dict[int, Any] = {id(int): numbers.wrap_int, id(float): numbers.wrap_float, id(str): strings.wrap}
_WRAPPERS |= dict.fromkeys(containers.KINDS, containers.wrap)


def _wrap(_original: Any, maker: Any, value: Any) -> Any:
    if (wrap := _WRAPPERS.get(id(type(value)))) is None:
        return PASS
    if not (miss := tracing(maker.tx)) or not takes_guards(maker.source):
        return PASS
    return wrap(miss, maker, value)


def _trace_frame(original: Any, code: Any, *args: Any, **kwargs: Any) -> Any:
    miss = current.get()
    while miss and code is miss.frame.f_code:
        if miss.generalises:  # Dynamo remembers the floats that an earlier compile had to fix
            symbolic_convert.TensorifyState.clear()
        try:
            return original(code, *args, **kwargs)
        except exc.SkipFrame:
            raise
        except Exception:
            # Blame the sources that have yet to prove themselves, or else all.
            chosen = miss.attempt.chosen.keys() - miss.history.refused
            if not chosen:
                raise
            miss.history.refused |= chosen - miss.history.generalised or chosen
    return original(code, *args, **kwargs)


def _attempting(original: Any, translator: Any) -> None:
    if (miss := current.get()) is None or translator.f_code is not miss.frame.f_code:
        original(translator)
        return
    miss.attempt, miss.graph, miss.is_shared = Attempt(translator), None, False
    miss.generalised = []
    original(translator)
    _require_sound(miss, translator.output)
    _settle(miss, translator, may_back_off=miss.graph is None)
    miss.history.breaks.add(_break_of(translator))


def _require_sound(miss: Miss, output: Any) -> None:
    """Past its limit stock runs eagerly, and so gets right what Dynamo would get wrong."""
    if miss.is_past_limit and (reason := next(iter(assumptions.of(output).unseen), None)):
        raise exc.SkipFrame(f"it has reached the recompile limit, and {reason}")


def _break_of(translator: Any) -> int | None:
    reason = translator.output.compile_subgraph_reason
    return translator.current_instruction.offset if reason and reason.graph_break else None


def _settle(miss: Miss, translator: Any, *, may_back_off: bool) -> None:
    """Find out which sources the trace has left general. Start again if some only get in its way."""
    attempt, history = miss.attempt, miss.history
    if attempt.is_spoiled:
        miss.back_off([])
    if (unlisted := arithmetic.in_unlisted_operations(attempt)) and may_back_off:
        miss.back_off(unlisted)
    miss.generalised = [name for name, has_worked in attempt.chosen.items() if has_worked()]
    new = attempt.chosen.keys() - history.generalised
    failed = new - set(miss.generalised)
    if history.breaks and _break_of(translator) not in (None, *history.breaks):
        failed = new
    if failed and may_back_off:
        miss.back_off(sorted(failed))
    history.refused |= failed


def _call_backend(original: Any, output: Any, module: Any, inputs: list[Any]) -> Any:
    miss = current.get()
    if miss is None or output.root_tx.f_code is not miss.frame.f_code or miss.graph:
        return original(output, module, inputs)
    _require_sound(miss, output)
    if miss.attempt.chosen or miss.attempt.is_spoiled:
        numbers.check_graph(miss, output, module)
        _settle(miss, output.root_tx, may_back_off=True)
    lookup = None
    try:
        lookup = sharing.Lookup(output, module, inputs, miss.backend)
        miss.graph = lookup.find()
    except Exception as error:
        report_failure("recompiles", error)
    miss.is_shared = miss.graph is not None
    if miss.graph is None:
        if not miss.may_call_the_backend():
            raise exc.SkipFrame("its graph is a new one, and it has reached the recompile limit")
        call = functools.partial(original, output, module, inputs)
        miss.graph = lookup.compile(call) if lookup else sharing.Graph(call())
    return miss.graph.code


def _translator_made(_result: None, translator: Any, *_: Any, **__: Any) -> None:
    if (miss := current.get()) and miss.generalises:
        translator.dispatch_table = _dispatch_table(translator.__class__)


@functools.cache
def _dispatch_table(cls: Any) -> list[Any]:
    """Dynamo's handlers of instructions. Ours go first, and return whether they have done the work."""
    table = list(cls.dispatch_table)

    def chained(ours: Any, stock: Any, translator: Any, instruction: Any) -> None:
        if not ((miss := tracing(translator)) and ours(miss, translator, instruction, stock)):
            stock(translator, instruction)

    for opcode, handler in (*strings.HANDLERS.items(), *containers.HANDLERS.items()):
        table[opcode] = functools.partial(chained, handler, table[opcode])
    return table


def install(patches: Patches) -> None:
    patches.around(manifest.FRAME_ATTEMPTED, _trace_frame)
    patches.around(manifest.FRAME_TRACED, _attempting)
    patches.around(manifest.BACKEND_RUN, _call_backend)
    patches.after(manifest.TRANSLATOR_MADE, _translator_made)
    patches.instead(manifest.VALUE_WRAPPED, _wrap)
    numbers.install(patches)
    arithmetic.install(patches)
    entries.on_reset.append(sharing.forget)
    patches.on_undo(entries.on_reset.clear)
    patches.on_undo(sharing.forget)
