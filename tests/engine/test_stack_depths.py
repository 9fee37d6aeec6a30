"""The depth of the value stack, which the watcher of untraced code relies on to read an operand."""

import argparse
import asyncio.base_events
import dataclasses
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
