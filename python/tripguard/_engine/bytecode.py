"""Reduces bytecode to the few instructions that the engine's prover follows (`src/source/routine.h`).

Whatever is not known here becomes "stop", which matters only if the prover reaches it.
"""

import types

from tripguard import _core
from tripguard._objects import bytecode

Instruction = tuple[str, int, object]

# The prover's calls take no NULL slot, so PUSH_NULL has nothing to do.
_IDLE = {"RESUME", "NOP", "NOT_TAKEN", "COPY_FREE_VARS", "PRECALL", "PUSH_NULL"}
_BARE = {
    "BINARY_SUBSCR": "item",
    "TO_BOOL": "truth",
    "UNARY_NOT": "negate",
    "POP_TOP": "pop",
    "RETURN_VALUE": "finish",
}
_NAMED = {"LOAD_GLOBAL": "global", "LOAD_ATTR": "attribute", "LOAD_SUPER_ATTR": "super_attribute"}
_LOCAL_ACCESS = {
    "LOAD_FAST": ("load",),
    "LOAD_FAST_CHECK": ("load",),
    "STORE_FAST": ("store",),
    "LOAD_FAST_LOAD_FAST": ("load", "load"),
    "STORE_FAST_LOAD_FAST": ("store", "load"),
    "STORE_FAST_STORE_FAST": ("store", "store"),
}
_JUMP_TESTS = {
    "TRUE": (),
    "FALSE": ("negate",),
    "NONE": ("constant", "identical"),
    "NOT_NONE": ("constant", "identical", "negate"),
}


def _bare(*names: str) -> list[Instruction]:
    return [(name, 0, None) for name in names]


def _jump(name: str, target: int) -> list[Instruction] | None:
    """`target` is a byte offset, which `translate` later turns into an instruction index."""
    name = name.replace("POP_JUMP_FORWARD_IF_", "POP_JUMP_IF_")
    if name == "JUMP_FORWARD":
        return [("jump", target, None)]
    if (test := _JUMP_TESTS.get(name.removeprefix("POP_JUMP_IF_"))) is not None:
        return [*_bare(*test), ("jump_if_true", target, None)]
    if (test := _JUMP_TESTS.get(name.removeprefix("JUMP_IF_").removesuffix("_OR_POP"))) is not None:
        return [*_bare("copy", *test), ("jump_if_true", target, None), *_bare("pop")]
    return None


def _variable(name: str, value: str | tuple[str, ...], code: types.CodeType) -> list[Instruction] | None:
    if name == "LOAD_DEREF" and value in code.co_freevars:
        return [("free", code.co_freevars.index(value), None)]
    operations = _LOCAL_ACCESS.get(name.replace("_BORROW", ""))
    variables = value if isinstance(value, tuple) else (value,)
    if operations is None or not all(variable in code.co_varnames for variable in variables):
        return None
    return [(op, code.co_varnames.index(it), None) for op, it in zip(operations, variables, strict=True)]


def _operator(name: str, instruction: bytecode.Instruction) -> list[Instruction] | None:
    negated = _bare("negate") if instruction.argument else []
    match name:
        case "CONTAINS_OP":
            return _bare("contains") + negated
        case "IS_OP":
            return _bare("identical") + negated
        case "COMPARE_OP" if instruction.value in ("==", "!="):
            return _bare("equal", "negate") if instruction.value == "!=" else _bare("equal")
        case "FORMAT_SIMPLE" | "FORMAT_VALUE" if not instruction.argument:
            return [("text", 1, None)]
        case "BUILD_STRING":
            return [("text", instruction.value, None)]
        case "CALL":
            return [("call", instruction.value, None)]
        case "COPY" if instruction.argument == 1:
            return _bare("copy")
        case "RAISE_VARARGS" if instruction.argument == 1:
            return _bare("raise")
    return None


def _expand(instruction: bytecode.Instruction, code: types.CodeType) -> list[Instruction]:
    name, value = instruction.name, instruction.value
    if name in _IDLE:
        return []
    if name in _BARE:
        return _bare(_BARE[name])
    if name in _NAMED:
        return [(_NAMED[name], 0, value)]
    if name in ("LOAD_CONST", "RETURN_CONST") and _core.is_constant(value):
        return [("constant", 0, value), *(_bare("finish") if name == "RETURN_CONST" else [])]
    expansion = _jump(name, value) if "JUMP" in name else _variable(name, value, code)
    return expansion or _operator(name, instruction) or _bare("stop")


def translate(code: types.CodeType) -> tuple[int, tuple[Instruction, ...]]:
    """Return the index of the `__class__` cell, or -1, and the instructions."""
    instructions: list[Instruction] = []
    index_at: dict[int, int] = {}
    for instruction in bytecode.instructions(code):
        index_at[instruction.start] = len(instructions)
        instructions += _expand(instruction, code)
    linked = (
        (name, index_at[count] if name.startswith("jump") else count, operand)
        for name, count, operand in instructions
    )
    free = code.co_freevars
    return free.index("__class__") if "__class__" in free else -1, tuple(linked)
