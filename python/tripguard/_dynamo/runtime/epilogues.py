"""Shortens the bytecode that runs after a graph: to nothing, if it only returns one of the results."""

import functools
from typing import Any

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.runtime import feeding
from tripguard._dynamo.runtime.temporary_lists import without_temporary_lists

# Past this, the lists are a small part of the work, and removing them would take long.
_LONGEST = 600
_IDLE = ("RESUME", "COPY_FREE_VARS", "MAKE_CELL", "NOP")


def _returned_result(epilogue: list[Any]) -> int | None:
    steps = [it for it in epilogue if it.opname != "DELETE_FAST"]
    match [it.opname for it in steps]:
        case ["UNPACK_SEQUENCE", "RETURN_VALUE"]:
            return 0
        case ["STORE_FAST", "LOAD_FAST", "LOAD_CONST", "BINARY_SUBSCR" | "BINARY_OP", "RETURN_VALUE"]:
            is_result = steps[0].argval == steps[1].argval and type(steps[2].argval) is int
            return steps[2].argval if is_result else None
    return None


def _traced(_result: None, tracer: Any) -> None:
    output = tracer.output
    if (order := feeding.order_of(output)) is None:
        return
    instructions = output.output_instructions
    first, last = (next(i for i, it in enumerate(instructions) if it is mark) for mark in order.instructions)
    epilogue = instructions[last + 1 :]
    if len(epilogue) <= _LONGEST and any(it.opname == "BUILD_LIST" for it in epilogue):
        shorter = without_temporary_lists(epilogue, functools.partial(output.new_var, "tripguard_value"))
        epilogue = instructions[last + 1 :] = shorter or epilogue
    if all(it.opname in _IDLE for it in instructions[:first]):
        order.returned_result = _returned_result(epilogue)


def install(patches: Patches) -> None:
    patches.after(manifest.FRAME_TRACED, _traced)
