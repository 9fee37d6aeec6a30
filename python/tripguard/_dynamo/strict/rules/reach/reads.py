"""The variables, attributes and items that a function's bytecode loads, and those that it stores to."""

import dataclasses
import dis
import functools
import types
from typing import Literal, NamedTuple

Link = tuple[Literal["attribute", "item"], object]

_CHANGING_METHODS = frozenset(
    [
        "append",
        "appendleft",
        "add",
        "clear",
        "discard",
        "extend",
        "insert",
        "move_to_end",
        "pop",
        "popitem",
        "popleft",
        "remove",
        "setdefault",
        "update",
    ]
)
_FILLER = ("EXTENDED_ARG", "PUSH_NULL", "NOP", "PRECALL")
_STORES = {"STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}


class Chain(NamedTuple):
    """An expression such as `settings.table["key"]`, as far as it is made of names and constants."""

    start: Literal["global", "cell", "import", "self", "other"]
    name: str
    links: tuple[Link, ...] = ()

    def then(self, link: Link) -> "Chain":
        return self._replace(links=(*self.links, link))


@dataclasses.dataclass
class Reads:
    loaded: dict[Chain, None] = dataclasses.field(default_factory=dict)
    updated: set[Chain] = dataclasses.field(default_factory=set)
    """What the code changes in place, or computes from its own old value: counters and tables."""
    assigned: set[Chain] = dataclasses.field(default_factory=set)
    texts: set[str] = dataclasses.field(default_factory=set)
    """Its string constants, any of which may be a key or a name."""


def _start(instruction: dis.Instruction, free: frozenset[str], imported: dict[str, Chain]) -> Chain | None:
    name, value = instruction.opname, instruction.argval
    if name == "LOAD_GLOBAL":
        return Chain("global", value)
    if name == "LOAD_DEREF" and value in free:
        return Chain("cell", value)
    if "LOAD_FAST" in name or name == "LOAD_DEREF":
        variable = value[-1] if isinstance(value, tuple) else value
        return imported.get(variable) or Chain("self" if variable in ("self", "cls") else "other", "")
    return None


def _constant_link(chain: Chain, ahead: list[dis.Instruction]) -> tuple[Chain, int] | None:
    """For `[key]` and `.get(key`: the longer chain, and how many instructions that takes."""
    if len(ahead) < 2 or ahead[0].opname not in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return None
    if type(key := ahead[0].argval) not in (str, int):
        return None
    if ahead[1].opname == "BINARY_SUBSCR" or ahead[1].argrepr == "[]":
        return chain.then(("item", key)), 2
    if chain.links[-1:] == (("attribute", "get"),):
        return chain._replace(links=(*chain.links[:-1], ("item", key))), 1
    return None


def _imports(instructions: list[dis.Instruction]) -> dict[str, Chain]:
    """The local variables that `import` statements bind."""
    found, chain, module = {}, None, None
    for index, instruction in enumerate(instructions):
        if instruction.opname == "IMPORT_NAME":
            level, names = (it.argval for it in instructions[index - 2 : index])
            module = Chain(
                "import", "." * level + (instruction.argval if names else instruction.argval.split(".")[0])
            )
            chain, is_from = module, bool(names)
        elif instruction.opname == "IMPORT_FROM" and module and chain:
            chain = (module if is_from else chain).then(("attribute", instruction.argval))
        elif (
            instruction.opname.startswith("STORE_")
            and chain
            and instructions[index - 1].opname.startswith("IMPORT")
        ):
            found[instruction.argval if isinstance(instruction.argval, str) else instruction.argval[0]] = (
                chain
            )
    return found


def _place(instruction: dis.Instruction) -> object:
    return instruction.positions and (instruction.positions.lineno, instruction.positions.col_offset)


def _line(instruction: dis.Instruction) -> object:
    return instruction.positions and instruction.positions.lineno


def _stored(instruction: dis.Instruction, free: frozenset[str], target: Chain | None) -> Chain | None:
    """`target` is the expression that an attribute or item would be stored into."""
    name, value = instruction.opname, instruction.argval
    if name in ("STORE_GLOBAL", "DELETE_GLOBAL") or (name == "STORE_DEREF" and value in free):
        return Chain("cell" if name == "STORE_DEREF" else "global", value)
    if name not in _STORES or target is None:
        return None
    return target.then(("attribute", value)) if "ATTR" in name else target


def _add(reads: Reads, code: types.CodeType, free: frozenset[str]) -> None:
    instructions = [it for it in dis.get_instructions(code) if it.opname not in _FILLER]
    imported, index = _imports(instructions), 0
    # A store has the same place in the source as the first load of the expression that it stores into.
    by_place: dict[object, Chain] = {}
    last: Chain | None = None
    lines: dict[Chain, object] = {}  # where each was last loaded
    keyed: set[Chain] = set()
    while index < len(instructions):
        instruction = instructions[index]
        name, index = instruction.opname, index + 1
        chain = _start(instruction, free, imported)
        if (
            name in ("LOAD_ATTR", "LOAD_METHOD") and instructions[index - 2].opname != "COPY"
        ):  # not `a.b += 1`
            chain, index = Chain("other", ""), index - 1
        elif name == "LOAD_SUPER_ATTR":
            chain = Chain("self", "", (("attribute", instruction.argval),))
        elif stored := _stored(instruction, free, by_place.get(_place(instruction), last)):
            is_item = "ATTR" not in name and name in _STORES and stored not in keyed
            is_update = instructions[index - 2].opname == "SWAP" or lines.get(stored) == _line(instruction)
            (reads.updated if is_item or is_update else reads.assigned).add(stored)
        if chain is None:
            continue
        while index < len(instructions):
            if instructions[index].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                chain, index = chain.then(("attribute", instructions[index].argval)), index + 1
            elif longer := _constant_link(chain, instructions[index : index + 2]):
                chain, index = longer[0], index + longer[1]
            else:
                break
        following = [it.opname for it in instructions[index : index + 2]]
        if (
            following[1:]
            and following[0] in ("LOAD_CONST", "LOAD_SMALL_INT")
            and following[1] in ("STORE_SUBSCR", "COPY")
        ):
            chain = chain.then(("item", instructions[index].argval))  # just this item is stored to
            keyed.add(chain)
        elif following[:1] != ["STORE_ATTR"]:
            lines[chain] = _line(instruction)
        by_place[_place(instruction)] = last = chain
        if chain.links and chain.links[-1][1] in _CHANGING_METHODS and chain.links[-1][0] == "attribute":
            reads.updated.add(chain._replace(links=chain.links[:-1]))
        if following[:1] != ["STORE_ATTR"]:
            reads.loaded[chain] = None
    reads.texts |= {it for it in code.co_consts if type(it) is str and len(it) < 100}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            _add(reads, inner, free & frozenset(inner.co_freevars))


@functools.lru_cache(maxsize=2048)
def reads_of(code: types.CodeType) -> Reads:
    """With those of the functions and comprehensions inside it."""
    _add(reads := Reads(), code, frozenset(code.co_freevars))
    return reads
