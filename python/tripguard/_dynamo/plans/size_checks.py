"""Copies a function that Inductor generated, without the size checks that the guards already imply.

The copy lives only in the plan. Nothing is written to Inductor's caches, which stock processes share.
"""

import ast
import re
import types
from collections.abc import Mapping
from typing import Any

Layout = tuple[tuple[int | None, ...], tuple[int | None, ...]]
"""Sizes and strides."""

_UNPACKING = re.compile(r"\s+([\w, ]+) = args")
_CHECK = re.compile(
    r"(\s+)assert_size_stride(_grouped)?\(([\w, ]+|\([\w, ]+\)), (\([\d, ()]*\))(, 'input')?\)"
)


def _implies(guarded: Layout | None, sizes: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Inductor ignores the stride of a dimension that has one element."""
    return (
        guarded is not None
        and guarded[0] == sizes
        and all(size < 2 or it == wanted for size, it, wanted in zip(sizes, guarded[1], strides, strict=True))
    )


def _unless_proven(line: str, layouts: Mapping[str, Layout | None]) -> str:
    """Replaces a check that the guards imply with `pass`. Checks of symbolic sizes or non-inputs stay."""
    if not (found := _CHECK.fullmatch(line)):
        return line
    indent, is_grouped, names, numbers, _ = found.groups()
    sizes, strides = ast.literal_eval(numbers)
    checks = zip(
        re.findall(r"\w+", names), *((sizes, strides) if is_grouped else ([sizes], [strides])), strict=True
    )
    return f"{indent}pass" if all(_implies(layouts.get(name), *wanted) for name, *wanted in checks) else line


def without_proven_checks(call: Any, source: str, layouts: Mapping[int, Layout | None]) -> Any:
    """`source` is the text of the module that defines `call`. `layouts` is keyed by input position."""
    function = getattr(call, "__func__", call)
    if not isinstance(function, types.FunctionType) or function.__closure__:
        return call
    code = function.__code__
    first, last = code.co_firstlineno, max(line or 0 for *_, line in code.co_lines())
    lines = source.split("\n")[first - 1 : last]
    if len(lines) < 2 or not lines[0].lstrip().startswith("def call("):
        return call
    if not (unpacking := next(filter(None, map(_UNPACKING.fullmatch, lines)), None)):
        return call
    by_name = {name: layouts.get(index) for index, name in enumerate(re.findall(r"\w+", unpacking[1]))}
    kept = [_unless_proven(line, by_name) for line in lines]
    if kept == lines:
        return call

    # The copy has the same line numbers, for tracebacks.
    opening = "if True:" if lines[0].startswith(" ") else ""
    module = compile("\n" * (first - 2) + "\n".join([opening, *kept]), code.co_filename, "exec")
    lean = next(it for it in module.co_consts if isinstance(it, types.CodeType))
    if lean.co_varnames != code.co_varnames:  # the source is not that of this function
        return call
    copy = types.FunctionType(lean.replace(co_qualname=code.co_qualname), function.__globals__)
    return copy if function is call else types.MethodType(copy, call.__self__)
