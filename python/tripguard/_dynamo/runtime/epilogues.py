"""Shortens the bytecode that runs after a graph."""

import functools
from typing import Any

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.runtime import feeding
from tripguard._dynamo.runtime.temporary_lists import without_temporary_lists

# In an epilogue of more instructions, the lists are a small part of the work, and slow to remove.
_LONGEST = 600


def _traced(_result: None, tracer: Any) -> None:
    output = tracer.output
    if (order := feeding.order_of(output)) is None:
        return
    instructions = output.output_instructions
    last = next(i for i, it in enumerate(instructions) if it is order.last_instruction)
    epilogue = instructions[last + 1 :]
    if len(epilogue) <= _LONGEST and any(it.opname == "BUILD_LIST" for it in epilogue):
        shorter = without_temporary_lists(epilogue, functools.partial(output.new_var, "tripguard_value"))
        instructions[last + 1 :] = shorter or epilogue


def install(patches: Patches) -> None:
    patches.after(manifest.FRAME_TRACED, _traced)
