"""Saves the bytecode that Dynamo has made, and the functions in which it resumes after a graph break."""

import itertools
import marshal
import types
from typing import Any

from torch._dynamo.resume_execution import ContinueExecutionCache

from tripguard import _core
from tripguard._dynamo.saving import descriptions, texts
from tripguard._dynamo.saving.errors import Rejected
from tripguard._dynamo.saving.writing import READER, Call, Writer
from tripguard._dynamo.strict.framework.assembly import written_code
from tripguard._objects.bytecode import instructions
from tripguard._objects.fingerprints import code_digest, digest

Lines = list[int | None]


def _resumed_from(code: types.CodeType) -> tuple[types.CodeType, tuple[Any, ...]] | None:
    """The function that `code` is the rest of, and the arguments with which Dynamo has made it."""
    if code not in ContinueExecutionCache.generated_code_metadata:
        return None
    original = ContinueExecutionCache.generated_code_metadata[code].code
    return original, next(key for key, it in ContinueExecutionCache.cache[original].items() if it is code)


def fingerprint(code: types.CodeType) -> str:
    """A digest of the code. Resume code has names that vary by process, so its origin is digested instead."""
    if (resumed := _resumed_from(code)) is None:
        return code_digest(code)
    return digest(code_digest(resumed[0]), descriptions.contents(resumed[1]))


def _lines(code: types.CodeType) -> Lines:
    """The line number of each two-byte unit of the bytecode."""
    return [line for start, end, line in code.co_lines() for _ in range(start, end, 2)]


def _moves(old: Lines, code: types.CodeType) -> dict[int | None, int | None]:
    """Where each line of a function is now. An edit to a comment moves lines, and keeps the code."""
    return dict(zip(old, _lines(code), strict=False))


def _line_table(lines: Lines, first: int) -> bytes:
    """Encode lines as a `co_linetable` without columns. See CPython's `InternalDocs/code_objects.md`."""
    table, previous = bytearray(), first
    for line, units in itertools.groupby(lines):
        for left in range(len(list(units)), 0, -8):  # an entry covers at most eight units
            table.append(0x80 | (15 if line is None else 13) << 3 | min(left, 8) - 1)
            if line is not None:
                change, previous = line - previous, line
                number = -change << 1 | 1 if change < 0 else change << 1
                while number >= 64:
                    table.append(64 | number & 63)
                    number >>= 6
                table.append(number)
    return bytes(table)


def _placed(reader: Any, code: types.CodeType, old_lines: Lines, old_first: int) -> types.CodeType:
    """Gives rewritten code the name, file and lines that the frame's function has in this process."""
    of = reader.frame.f_code
    moves, shift = _moves(old_lines, of), of.co_firstlineno - old_first
    table = code.co_linetable
    if any(old is not None and new != old + shift for old, new in moves.items()):
        table = _line_table([moves.get(it, it and it + shift) for it in _lines(code)], of.co_firstlineno)
    return code.replace(
        co_filename=of.co_filename,
        co_name=of.co_name,
        co_qualname=of.co_qualname,
        co_firstlineno=of.co_firstlineno,
        co_linetable=table,
    )


def saved(code: types.CodeType, of: types.CodeType) -> Call:
    return Call(_placed, READER, code, _lines(of), of.co_firstlineno)


def globals_loaded(code: types.CodeType) -> set[str]:
    return {it.value for it in instructions(code) if it.name == "LOAD_GLOBAL"}


def _assembled(shell: bytes, constants: tuple[object, ...], names: tuple[str, ...]) -> Any:
    return marshal.loads(shell).replace(co_consts=constants, co_names=names)


def _own_code(reader: Any) -> types.CodeType:
    return written_code(reader.frame.f_code)


def _resume_code(original: types.CodeType, old_lines: Lines, line: int, key: tuple[Any, ...]) -> Any:
    """Have Dynamo make resume code again, so that it knows the code as its own and can break graphs in it."""
    if type(original) is not types.CodeType:
        raise Rejected("a function in which it breaks the graph is gone")
    now = _moves(old_lines, original).get(line) or original.co_firstlineno
    return ContinueExecutionCache.lookup(original, now, key[0], *key)


def _resume_function(code: types.CodeType, scope: dict[str, Any], name: str, is_direct: bool) -> Any:
    """Make a resume function as Dynamo and `runtime.resuming` do, or for a closure a factory of them."""
    if code.co_freevars and is_direct:
        return _core.resume_factory(code, scope, name)
    if code.co_freevars:
        return lambda closure: types.FunctionType(code, scope, name, None, closure)
    function = types.FunctionType(code, scope, name)
    if is_direct:
        _core.use_direct_lookup(function)
    return function


def resume_function(writer: Writer, code: types.CodeType, scope: dict[str, Any], is_direct: bool) -> Call:
    return Call(_resume_function, code, writer.reference(scope), "__resume_at", is_direct)


def special(writer: Writer, code: object) -> Call | None:
    if not isinstance(code, types.CodeType) or code is writer.locations.code.value:
        return None
    if code is written_code(writer.locations.code.value):
        return Call(_own_code, READER)
    if resumed := _resumed_from(code):
        return Call(_resume_code, resumed[0], _lines(resumed[0]), code.co_firstlineno, resumed[1])
    if id(code) in writer.locations.by_address:
        return None
    for text in texts.inside([it for it in code.co_consts if type(it) in (str, bytes, tuple)]):
        writer.texts.derive(text, is_needed=True)  # it may be a token that was cut out of a header
    shell = marshal.dumps(code.replace(co_consts=(), co_names=()))
    return Call(_assembled, shell, code.co_consts, code.co_names)
