"""Copies a function that Inductor generated, without the size checks that the guards already imply."""

import ast
import re
from collections.abc import Mapping
from typing import Any

from tripguard._dynamo.plans import generated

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
    lines = generated.lines_of(call, source)
    if not (unpacking := next(filter(None, map(_UNPACKING.fullmatch, lines)), None)):
        return call
    by_name = {name: layouts.get(index) for index, name in enumerate(re.findall(r"\w+", unpacking[1]))}
    kept = [_unless_proven(line, by_name) for line in lines]
    if kept == lines:
        return call
    lean = generated.code_of(call, kept)
    return generated.with_code(call, lean) if generated.has_same_variables(call, lean) else call
