"""What bytecode reads."""

import dis
import types
import weakref

_reads: "weakref.WeakKeyDictionary[types.CodeType, list[tuple[str, ...]]]" = weakref.WeakKeyDictionary()


def global_reads(code: types.CodeType) -> list[tuple[str, ...]]:
    """Each is a global's name, followed by the attributes that are read from it: `("F", "gelu")`."""
    if (known := _reads.get(code)) is not None:
        return known
    chains: list[list[str]] = []
    in_chain = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            chains.append([instruction.argval])
            in_chain = True
        elif in_chain and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            in_chain = False
    inner = (it for part in code.co_consts if isinstance(part, types.CodeType) for it in global_reads(part))
    found = _reads[code] = list(dict.fromkeys([*map(tuple, chains), *inner]))
    return found
