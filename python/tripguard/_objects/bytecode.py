"""What bytecode reads, in the same terms for each version of CPython."""

import dis
import inspect
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

# The instructions of CPython 3.11 to 3.15, under the names that `instructions` gives. Before one is added,
# `_dynamo/untraced/instructions.py` must handle whatever it reads.
_NAMES = """
    ASYNC_GEN_WRAP BEFORE_ASYNC_WITH BEFORE_WITH BINARY_OP BINARY_SLICE BINARY_SUBSCR BUILD_CONST_KEY_MAP
    BUILD_INTERPOLATION BUILD_LIST BUILD_MAP BUILD_SET BUILD_SLICE BUILD_STRING BUILD_TEMPLATE BUILD_TUPLE
    CALL CALL_FUNCTION_EX CALL_INTRINSIC_1 CALL_INTRINSIC_2 CALL_KW CHECK_EG_MATCH CHECK_EXC_MATCH
    CLEANUP_THROW COMPARE_OP CONTAINS_OP CONVERT_VALUE COPY COPY_FREE_VARS DELETE_ATTR DELETE_DEREF
    DELETE_FAST DELETE_GLOBAL DELETE_NAME DELETE_SUBSCR DICT_MERGE DICT_UPDATE END_ASYNC_FOR END_FOR END_SEND
    FORMAT_SIMPLE FORMAT_VALUE FORMAT_WITH_SPEC FOR_ITER GET_AITER GET_ANEXT GET_AWAITABLE GET_ITER GET_LEN
    GET_YIELD_FROM_ITER IMPORT_FROM IMPORT_NAME IMPORT_STAR IS_OP JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT
    JUMP_FORWARD JUMP_IF_FALSE_OR_POP JUMP_IF_TRUE_OR_POP KW_NAMES LIST_APPEND LIST_EXTEND LIST_TO_TUPLE
    LOAD_ASSERTION_ERROR LOAD_ATTR LOAD_BUILD_CLASS LOAD_CLASSDEREF LOAD_CLOSURE LOAD_CONST LOAD_DEREF
    LOAD_FAST LOAD_FAST_AND_CLEAR LOAD_FAST_BORROW LOAD_FAST_BORROW_LOAD_FAST_BORROW LOAD_FAST_CHECK
    LOAD_FAST_LOAD_FAST LOAD_FROM_DICT_OR_DEREF LOAD_FROM_DICT_OR_GLOBALS LOAD_GLOBAL LOAD_LOCALS LOAD_NAME
    LOAD_SPECIAL LOAD_SUPER_ATTR MAKE_CELL MAKE_FUNCTION MAP_ADD MATCH_CLASS MATCH_KEYS MATCH_MAPPING
    MATCH_SEQUENCE NOP NOT_TAKEN POP_EXCEPT POP_ITER POP_JUMP_BACKWARD_IF_FALSE POP_JUMP_BACKWARD_IF_NONE
    POP_JUMP_BACKWARD_IF_NOT_NONE POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE POP_JUMP_FORWARD_IF_NONE
    POP_JUMP_FORWARD_IF_NOT_NONE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_IF_NONE
    POP_JUMP_IF_NOT_NONE POP_JUMP_IF_TRUE POP_TOP PRECALL PREP_RERAISE_STAR PRINT_EXPR PUSH_EXC_INFO PUSH_NULL
    RAISE_VARARGS RERAISE RESUME RETURN_CONST RETURN_GENERATOR RETURN_VALUE SEND SETUP_ANNOTATIONS SET_ADD
    SET_FUNCTION_ATTRIBUTE SET_UPDATE STORE_ATTR STORE_DEREF STORE_FAST STORE_FAST_LOAD_FAST
    STORE_FAST_STORE_FAST STORE_GLOBAL STORE_NAME STORE_SLICE STORE_SUBSCR SWAP TO_BOOL UNARY_INVERT
    UNARY_NEGATIVE UNARY_NOT UNARY_POSITIVE UNPACK_EX UNPACK_SEQUENCE WITH_EXCEPT_START YIELD_VALUE
"""
KNOWN = frozenset(_NAMES.split())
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
        elif name == "LOAD_SMALL_INT":
            name = "LOAD_CONST"
        elif name == "LOAD_COMMON_CONSTANT":  # from 3.15 that includes None, True, False, "" and -1
            name, value = "LOAD_CONST", dis._common_constants[argument]  # type: ignore[attr-defined]
        elif name == "KW_NAMES":
            value = code.co_consts[argument]
        elif name in ("PRECALL", "CALL"):  # 3.11 credits the first with what the second takes off the stack
            effects = (0, 0) if name == "PRECALL" else (-argument - 1, 0)
        yield Instruction(name, argument, value, start, effects, it.opcode in _JUMPS)
        start = None


def stack_ends(code: types.CodeType, listed: list[Instruction]) -> dict[int, int]:
    """For each instruction that can run, how many slots of the frame are in use: its variables and its stack.

    Raises ValueError if an instruction is unknown, two ways to one disagree, or the stack would not fit.
    """
    if unknown := {it.name for it in listed} - KNOWN:
        raise ValueError(f"{code.co_qualname} has the unknown instruction {min(unknown)}")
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


def iterates_unseen(callee: Any) -> bool:
    """Whether it is a generator expression that itself takes the iterator of its argument, as from 3.15.

    It does so before it starts, where `sys.monitoring` reports no instruction.
    """
    is_function = type(callee) is types.FunctionType
    return sys.version_info >= (3, 15) and is_function and callee.__code__.co_varnames[:1] == (".0",)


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
