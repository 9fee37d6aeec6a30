"""What bytecode reads, in the same terms for each version of CPython."""

import dis
import inspect
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

_JUMPS = {*dis.hasjrel, *dis.hasjabs}
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_reads: "weakref.WeakKeyDictionary[types.CodeType, list[tuple[str, ...]]]" = weakref.WeakKeyDictionary()


class Instruction(NamedTuple):
    name: str
    argument: int
    value: Any
    """The name, constant, operator or jump target that the argument stands for."""
    start: int
    """Its offset, or that of the first EXTENDED_ARG before it."""
    effects: tuple[int, int]
    """How it changes the depth of the value stack: if it does not jump, and if it does."""
    jumps: bool


def instructions(code: types.CodeType) -> Iterator[Instruction]:
    start = None
    for it in dis.get_instructions(code):
        start = it.offset if start is None else start
        if it.opname == "EXTENDED_ARG":
            continue
        name, value, argument = it.opname, it.argval, it.arg or 0
        effects = (
            dis.stack_effect(it.opcode, it.arg, jump=False),
            dis.stack_effect(it.opcode, it.arg, jump=True),
        )
        if name == "BINARY_OP":
            name, value = "BINARY_SUBSCR" if it.argrepr == "[]" else name, it.argrepr
        elif name == "LOAD_METHOD":
            name = "LOAD_ATTR"
        elif name == "KW_NAMES":
            value = code.co_consts[argument]
        elif name in ("PRECALL", "CALL"):  # 3.11 credits the first with what the second takes off the stack
            effects = (0, 0) if name == "PRECALL" else (-argument - 1, 0)
        yield Instruction(name, argument, value, start, effects, it.opcode in _JUMPS)
        start = None


def stack_ends(code: types.CodeType, listed: list[Instruction]) -> dict[int, int]:
    """For each instruction that can run, how many slots of the frame are in use: its variables and its stack.

    Raises ValueError if two ways to an instruction disagree, or the stack would not fit.
    """
    index_at = {it.start: index for index, it in enumerate(listed)}
    # Before 3.13 a generator starts with the value that it is sent, which no instruction is credited with.
    pending = [(0, int(sys.version_info < (3, 13) and bool(code.co_flags & _RESUMABLE)))]
    handlers = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    pending += [(it.target, it.depth + it.lasti + 1) for it in handlers]
    depths: dict[int, int] = {}
    while pending:
        offset, depth = pending.pop()
        if depths.get(offset, depth) != depth or not 0 <= depth <= code.co_stacksize:
            raise ValueError(f"the stack of {code.co_qualname} has no one depth at offset {offset}")
        if offset not in depths:
            depths[offset], it = depth, listed[index := index_at[offset]]
            if it.jumps:
                pending.append((it.value, depth + it.effects[1]))
            if not it.name.startswith(_ENDS) and index + 1 < len(listed):
                pending.append((listed[index + 1].start, depth + it.effects[0]))
    variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    return {offset: variables + depth for offset, depth in depths.items()}


def nested_codes(code: types.CodeType) -> Iterator[types.CodeType]:
    """The code of the functions, classes and comprehensions inside this code, at every depth."""
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield constant
            yield from nested_codes(constant)


def global_reads(code: types.CodeType) -> list[tuple[str, ...]]:
    """Each global that the code reads, with the attributes read from it, as in `("F", "gelu")`."""
    if (known := _reads.get(code)) is None:
        chains: list[list[str]] = []
        in_chain = False
        for it in (each for part in (code, *nested_codes(code)) for each in instructions(part)):
            if it.name == "LOAD_GLOBAL":
                chains.append([it.value])
            elif in_chain and it.name == "LOAD_ATTR":
                chains[-1].append(it.value)
            in_chain = it.name == "LOAD_GLOBAL" or (in_chain and it.name == "LOAD_ATTR")
        known = _reads[code] = list(dict.fromkeys(map(tuple, chains)))
    return known
