"""The depth of the value stack, which the watcher of untraced code relies on to read an operand."""

import argparse
import asyncio.base_events
import dataclasses
import dis
import inspect

import pytest

from tripguard._objects import bytecode


@pytest.mark.parametrize("module", [argparse, asyncio.base_events, dataclasses, inspect])
def test_the_stack_holds_just_the_result_at_each_return(module):
    top, returns = compile(inspect.getsource(module), module.__name__, "exec"), 0
    for code in bytecode.nested_codes(top):
        listed = list(bytecode.instructions(code))
        ends = bytecode.stack_ends(code, listed)
        variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
        for it in listed:
            if it.name == "RETURN_VALUE" and it.start in ends:
                returns += 1
                assert ends[it.start] == variables + 1, code.co_qualname
    assert returns > 20


def test_each_instruction_of_this_python_is_known():
    renamed = {"LOAD_METHOD", "LOAD_SMALL_INT", "LOAD_COMMON_CONSTANT"}
    never_listed = {"CACHE", "EXTENDED_ARG", "RESERVED", "ENTER_EXECUTOR", "TRACE_RECORD"}
    never_listed |= {"EXIT_INIT_CHECK", "INTERPRETER_EXIT"}
    real = {name for name, it in dis.opmap.items() if it < 256 and not name.startswith("INSTRUMENTED_")}
    assert real - renamed - never_listed - bytecode.KNOWN == set()


def test_code_with_an_unknown_instruction_is_declined(monkeypatch):
    code = (lambda it: it.name).__code__
    monkeypatch.setattr(bytecode, "KNOWN", bytecode.KNOWN - {"LOAD_ATTR"})
    with pytest.raises(ValueError, match="unknown instruction LOAD_ATTR"):
        bytecode.stack_ends(code, list(bytecode.instructions(code)))


@pytest.mark.parametrize("value", [None, True, False, "", -1, 0, 7, 1000, "text"])
def test_a_constant_is_one_instruction_however_it_is_loaded(value):
    listed = bytecode.instructions(compile(f"f({value!r})", "", "eval"))
    assert [repr(it.value) for it in listed if it.name == "LOAD_CONST"] == [repr(value)]
