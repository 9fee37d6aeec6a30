"""Makes edited copies of a function that Inductor generated.

A copy lives only in the plan. Nothing is written to Inductor's caches, which stock processes share.
"""

import types
from typing import Any


def _function_of(call: Any) -> Any:
    return getattr(call, "__func__", call)


def lines_of(call: Any, source: str) -> list[str]:
    """The lines of `call` in `source`, the text of its module. Empty if it is not Inductor's function."""
    function = _function_of(call)
    if not isinstance(function, types.FunctionType) or function.__closure__:
        return []
    code = function.__code__
    first, last = code.co_firstlineno, max(line or 0 for *_, line in code.co_lines())
    lines = source.split("\n")[first - 1 : last]
    return lines if len(lines) > 1 and lines[0].lstrip().startswith("def call(") else []


def code_of(call: Any, lines: list[str]) -> types.CodeType:
    """Compile lines in place of those of `call`. They get its name and line numbers, for tracebacks."""
    code = _function_of(call).__code__
    opening = "if True:" if lines[0].startswith(" ") else ""
    module = compile(
        "\n" * (code.co_firstlineno - 2) + "\n".join([opening, *lines]), code.co_filename, "exec"
    )
    made = next(it for it in module.co_consts if isinstance(it, types.CodeType))
    return made.replace(co_qualname=code.co_qualname)


def has_same_variables(call: Any, code: types.CodeType) -> bool:
    """False if the source was not that of this function."""
    return bool(code.co_varnames == _function_of(call).__code__.co_varnames)


def with_code(call: Any, code: types.CodeType, *defaults: object) -> Any:
    function = _function_of(call)
    copy = types.FunctionType(code, function.__globals__, argdefs=defaults or None)
    return copy if function is call else types.MethodType(copy, call.__self__)
