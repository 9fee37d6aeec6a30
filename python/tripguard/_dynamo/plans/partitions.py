"""Shortens the function that hands a graph's inputs to its first partition, as under CUDA graphs.

Inductor gives each of the hundreds of inputs a variable, only to put it in another list:

    a, b, c = args
    args.clear()                        # becomes:
    partition0_args = [c, a, b]         partition0_args, b = regroup(args)
    del c, a
"""

import re
from typing import Any

from tripguard import _core
from tripguard._dynamo.plans import generated
from tripguard._dynamo.plans.descriptions import Regrouping

_OPENING = re.compile(
    r"(?P<indent> +)def call\(self, args\):\n"
    r" +(?P<inputs>[\w, ]+) = args\n"
    r" +args\.clear\(\)\n"
    r"(?P<sizes>(?: +\w+ = \w+\n)*)"
    r" +partition0_args = \[(?P<passed>[\w, ]+)\]\n"
    r" +del (?P<deleted>[\w, ]+)\n"
)


def _names(text: str) -> list[str]:
    return re.findall(r"\w+", text)


def with_short_opening(call: Any, source: str) -> Any:
    lines = generated.lines_of(call, source)
    if not (found := _OPENING.match("\n".join(lines))):
        return call
    inputs = {name: position for position, name in enumerate(_names(found["inputs"]))}
    sizes = dict(re.findall(r"(\w+) = (\w+)", found["sizes"]))  # a dynamic size has a second name
    passed, deleted = [sizes.get(it, it) for it in _names(found["passed"])], _names(found["deleted"])
    is_known = {*passed, *deleted, *sizes.values()} <= inputs.keys() and inputs.keys().isdisjoint(sizes)
    if not is_known or not generated.has_same_variables(call, generated.code_of(call, lines)):
        return call

    gone = set(deleted)
    kept = {name: it for name, it in inputs.items() if name not in gone}
    kept |= {size: inputs[name] for size, name in sizes.items()}
    description = Regrouping(len(inputs), tuple(inputs[it] for it in passed), tuple(kept.values()))
    opening = [
        f"{found['indent']}def call(self, args, regroup=None):",
        f"{found['indent']}    ({', '.join(['partition0_args', *kept])},) = regroup(args)",
    ]
    length = found[0].count("\n")
    edited = [*opening, *[""] * (length - len(opening)), *lines[length:]]
    return generated.with_code(call, generated.code_of(call, edited), _core.regrouping(description))
