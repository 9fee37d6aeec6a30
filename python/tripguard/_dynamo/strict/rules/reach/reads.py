"""The variables, attributes and items that a function's bytecode loads, and those that it stores to."""

import dataclasses
import dis
import functools
import itertools
import re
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
_LOGGING = ("print", "debug", "info", "warn", "warning", "warning_once", "error", "exception", "critical")
_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "@": "matmul", "**": "pow"}
_FILLER = ("EXTENDED_ARG", "PUSH_NULL", "NOP", "PRECALL")
_STORES = {"STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}


class Chain(NamedTuple):
    """An expression such as `settings.table["key"]`, as far as it is made of names and constants."""

    start: Literal["global", "cell", "import", "self", "other"]
    name: str
    """Of the variable or module. Empty for the result of a call, or of any other operation."""
    links: tuple[Link, ...] = ()

    def then(self, link: Link) -> "Chain":
        return self._replace(links=(*self.links, link))

    @property
    def last_name(self) -> object:
        return self.links[-1][1] if self.links else self.name


@dataclasses.dataclass
class Reads:
    loaded: dict[Chain, None] = dataclasses.field(default_factory=dict)
    updated: set[Chain] = dataclasses.field(default_factory=set)
    """What the code computes from its own old value, or stores any item into: counters and tables."""
    changed: set[Chain] = dataclasses.field(default_factory=set)
    """What it calls a method such as `append` on. That changes it only if it is a container."""
    assigned: set[Chain] = dataclasses.field(default_factory=set)
    """Less what it assigns only while that is None, which happens once."""
    operators: set[str] = dataclasses.field(default_factory=set)
    """The special methods behind its arithmetic."""
    computes_names: bool = False
    """Whether it loads an attribute whose name is not written there."""
    matches_classes: bool = False
    """Whether it has a pattern such as `case Point(x, y)`, which loads attributes that the class names."""
    texts: set[str] = dataclasses.field(default_factory=set)
    """Its string constants, any of which may be a key or a name."""


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    """From CPython 3.13 an instruction can do two loads or stores. The second has no place of its own."""
    found = []
    for it in dis.get_instructions(code):
        if "_FAST" in it.opname and isinstance(it.argval, tuple):
            first, second = re.findall("(?:LOAD|STORE)_FAST", it.opname)
            found.append(it._replace(opname=first, argval=it.argval[0]))
            found.append(it._replace(opname=second, argval=it.argval[1], positions=None))
        elif it.opname not in _FILLER:
            found.append(it)
    return found


def _start(instruction: dis.Instruction, free: frozenset[str], imported: dict[str, Chain]) -> Chain | None:
    name, value = instruction.opname, instruction.argval
    if name == "LOAD_GLOBAL":
        return Chain("global", value)
    if name == "LOAD_DEREF" and value in free:
        return Chain("cell", value)
    if name.startswith("LOAD_FAST") or name == "LOAD_DEREF":
        return imported.get(value) or Chain("self" if value in ("self", "cls") else "other", value)
    return None


def _is_subscript(instruction: dis.Instruction) -> bool:
    return instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"


def _constant_link(chain: Chain, ahead: list[dis.Instruction]) -> tuple[Chain, int] | None:
    """For `[key]` and `.get(key`: the longer chain, and how many instructions that takes."""
    if len(ahead) < 2 or ahead[0].opname not in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return None
    if type(key := ahead[0].argval) not in (str, int):
        return None
    if _is_subscript(ahead[1]):
        return chain.then(("item", key)), 2
    if chain.links[-1:] in ((("attribute", "get"),), (("attribute", "setdefault"),)):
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
            found[instruction.argval] = chain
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


def _end_of_statement(instructions: list[dis.Instruction], callee: dis.Instruction, index: int) -> int:
    """The index after this call, if its result is dropped. Otherwise `index`, that of its arguments."""
    for end in range(index, len(instructions) - 1):
        if instructions[end].opname.startswith("CALL") and _place(instructions[end]) == _place(callee):
            return end + 1 if instructions[end + 1].opname == "POP_TOP" else index
    return index


def _end_of_none_test(instructions: list[dis.Instruction], index: int) -> int:
    """If `index` tests for None, the offset up to which the code runs only for None. Otherwise 0."""
    test = instructions[index]
    if test.opname.endswith("IF_NONE"):  # `if ... is not None: return ...`
        body = [it.opname for it in instructions[index + 1 :] if it.offset < test.argval]
        returns = body and body[-1].startswith("RETURN") and not any("JUMP" in it for it in body)
        is_only_way = not any(it.argval == test.argval for it in instructions[:index] if "JUMP" in it.opname)
        return instructions[-1].offset if returns and is_only_way else 0
    if not test.opname.endswith("IF_NOT_NONE"):
        return 0
    entrances = (it.argval for it in instructions[:index] if "JUMP" in it.opname)  # as after an `or`
    return 0 if any(test.offset < it < test.argval for it in entrances) else int(test.argval)


def _extended(chain: Chain, instructions: list[dis.Instruction], index: int) -> tuple[Chain, int]:
    while index < len(instructions):
        if instructions[index].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chain, index = chain.then(("attribute", instructions[index].argval)), index + 1
        elif longer := _constant_link(chain, instructions[index : index + 2]):
            chain, index = longer[0], index + longer[1]
        else:
            break
    return chain, index


def _through_reflection(
    reads: Reads, callee: object, chain: Chain, instructions: list[dis.Instruction], index: int
) -> tuple[Chain, int]:
    """Follows `vars(chain)` and its like. `callee` is the name that was loaded just before `chain`."""
    following = instructions[index].opname
    is_by_name = callee in ("getattr", "hasattr") and following != "LOAD_CONST"
    reads.computes_names |= is_by_name or chain.last_name in (
        "attrgetter",
        "methodcaller",
        "__getattribute__",
    )
    if following == "CALL" and callee in ("vars", "asdict", "astuple"):
        if callee != "vars":  # these go into the fields too
            reads.loaded[Chain("other", "", (("attribute", "__dict__"),))] = None
        return _extended(chain.then(("attribute", "__dict__")), instructions, index + 1)
    if following == "CALL" and chain == Chain("global", "globals"):
        whole, end = _extended(chain, instructions, index + 1)
        if whole.links and whole.links[0][0] == "item":
            return Chain("global", str(whole.links[0][1]), whole.links[1:]), end
    return chain, index


def _add_implicit_loads(reads: Reads, instructions: list[dis.Instruction]) -> None:
    for before, instruction in itertools.pairwise(instructions):
        if instruction.opname == "MATCH_CLASS":
            reads.loaded |= {Chain("other", "", (("attribute", it),)): None for it in before.argval}
            reads.matches_classes |= bool(instruction.arg)
        elif instruction.opname == "BINARY_OP" and (name := _OPERATORS.get(instruction.argrepr.rstrip("="))):
            reads.operators |= {f"__{name}__", f"__{'i' if '=' in instruction.argrepr else 'r'}{name}__"}


def _add(reads: Reads, code: types.CodeType, free: frozenset[str]) -> None:
    instructions = _instructions(code)
    _add_implicit_loads(reads, instructions)
    imported, index = _imports(instructions), 0
    # A store has the same place in the source as the first load of the expression that it stores into.
    by_place: dict[object, Chain] = {}
    last: Chain | None = None
    placeless: Chain | None = None  # the first since the last statement
    lines: dict[Chain, object] = {}  # where each was last loaded
    keyed: set[Chain] = set()
    none_until: dict[Chain, int] = {}
    while index < len(instructions):
        instruction = instructions[index]
        name, index = instruction.opname, index + 1
        chain = _start(instruction, free, imported)
        nearest = last if "ATTR" in name else placeless or last
        if name.startswith(("STORE_", "POP_")):
            placeless = None
        if (
            name in ("LOAD_ATTR", "LOAD_METHOD") and instructions[index - 2].opname != "COPY"
        ):  # not `a.b += 1`
            table = by_place.get(_place(instruction))
            if table and instruction.argval in _CHANGING_METHODS and _is_subscript(instructions[index - 2]):
                reads.changed.add(table)  # `table[key].append`
            chain, index = Chain("other", ""), index - 1
        elif name == "LOAD_SUPER_ATTR":
            chain = Chain("self", "", (("attribute", instruction.argval),))
        elif stored := _stored(instruction, free, by_place.get(_place(instruction), nearest)):
            is_item = "ATTR" not in name and name in _STORES and stored not in keyed
            is_update = instructions[index - 2].opname == "SWAP" or lines.get(stored) == _line(instruction)
            if instruction.offset >= none_until.get(stored, 0):
                (reads.updated if is_item or is_update else reads.assigned).add(stored)
        if chain is None:
            continue
        chain, index = _extended(chain, instructions, index)
        if instruction.positions is None and chain.links:
            instruction = instructions[index - 1]  # an attribute or item starts where its object does
        chain, index = _through_reflection(reads, last and last.last_name, chain, instructions, index)
        none_until[chain] = max(none_until.get(chain, 0), _end_of_none_test(instructions, index))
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
        if instruction.positions is None:
            placeless = placeless or chain
        if chain.links and chain.links[-1][1] in _CHANGING_METHODS and chain.links[-1][0] == "attribute":
            reads.changed.add(chain._replace(links=chain.links[:-1]))
        if following[:1] != ["STORE_ATTR"]:
            reads.loaded[chain] = None
        if chain.last_name in _LOGGING and (chain.links or chain.start == "global"):
            index = _end_of_statement(instructions, instruction, index)  # what is only logged does not count
    reads.texts |= {it for it in code.co_consts if type(it) is str and len(it) < 100}
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            _add(reads, inner, free & frozenset(inner.co_freevars))


@functools.lru_cache(maxsize=2048)
def reads_of(code: types.CodeType) -> Reads:
    """With those of the functions and comprehensions inside it."""
    _add(reads := Reads(), code, frozenset(code.co_freevars))
    return reads
