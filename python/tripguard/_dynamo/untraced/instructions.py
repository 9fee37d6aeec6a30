"""Follows one frame, and passes the operands of each instruction on to `accesses` or `calls`."""

import builtins
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from tripguard import _core
from tripguard._dynamo.untraced import calls, steps
from tripguard._dynamo.untraced.accesses import is_equal_only_to_itself
from tripguard._dynamo.untraced.calls import Calls, OnResult
from tripguard._dynamo.untraced.facts import claim_of
from tripguard._dynamo.untraced.reads import Read, Use
from tripguard._objects import bytecode, owners
from tripguard._objects.bytecode import Instruction
from tripguard._objects.lookups import ABSENT, finish_import

_OPERATORS = {"+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow"}
_OPERATORS |= {"@": "matmul", "&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift"}
_COMPARISONS = {"<": "lt gt", ">": "gt lt", "<=": "le ge", ">=": "ge le", "==": "eq", "!=": "ne eq"}
_UNARY = {"UNARY_NEGATIVE": "__neg__", "UNARY_INVERT": "__invert__", "UNARY_POSITIVE": "__pos__"}
# After one of these, a value that has been read may have gone anywhere.
_BARRIERS = ("STORE_", "POP_", "JUMP_", "FOR_ITER", "COPY", "SWAP", "CALL", "YIELD", "SEND")


class Place(NamedTuple):
    """An instruction that has to be seen."""

    instruction: Instruction
    handle: Callable[..., OnResult | None] | None
    operands: int
    end: int
    """Of the slots that are in use."""
    following: int
    stretch: int
    """The same for all instructions that have no barrier between them."""
    keywords: tuple[str, ...]


class Watcher:
    """Args:
    is_internal: For the standard library, whose globals are its own business.
    is_invited: Whether the caller is watched too.
    """

    def __init__(
        self, seen: Calls, function: types.FunctionType, is_internal: bool, is_invited: bool
    ) -> None:
        self.seen, self.function, self.is_invited = seen, function, is_invited
        self.namespace = {} if is_internal else function.__globals__
        self.places = places_of(function.__code__)
        self.awaited: tuple[int, OnResult] | None = None
        self.stretch = -1
        self.loaded: list[tuple[int, Read]] = []
        """The reads of this stretch, each with the slot that its value went to."""

    def step(self, offset: int) -> bool:
        """False for an instruction that never matters."""
        if (place := self.places.get(offset)) is None:
            return False
        self.seen.recent.clear()
        self.seen.handled.clear()
        if awaited := self.awaited:
            self.awaited = None
            if awaited[0] == offset:  # or else it has raised
                has_other_owners = _core.has_other_owners(place.end - 1)
                awaited[1](_core.watched_slots(place.end - 1, place.end)[0], has_other_owners)
        if place.handle:
            if place.stretch != self.stretch:
                self.stretch, self.loaded = place.stretch, []
            slot = place.end - place.operands
            operands = _core.watched_slots(slot, place.end)
            self.seen.handled.update(map(id, operands))
            on_result = place.handle(self, place, *operands)
            self.awaited = on_result and (place.following, on_result)
            self.loaded += [(slot, it) for it in self.seen.recent]
        return True

    def load_global(self, place: Place, *_: object) -> None:
        namespace, name = self.seen.viewed(self.namespace), place.instruction.value
        finish_import(self.namespace, name)
        if self.seen.read(namespace, "key", name) is ABSENT and namespace:
            self.seen.add_root(vars(builtins), is_namespace=True)
            self.seen.read(vars(builtins), "key", name)
        self.seen.open_wrapper(self.namespace.get(name))

    def store_global(self, place: Place, value: object = None) -> None:
        self.seen.write(self.namespace, "key", place.instruction.value, value)

    def load_cell(self, place: Place, *_: object) -> None:
        self.seen.open_wrapper(self.seen.read(_variable(place), "attribute", "cell_contents"))

    def store_cell(self, place: Place, value: object = None) -> None:
        self.seen.write(_variable(place), "attribute", "cell_contents", value)

    def load_attribute(self, place: Place, owner: object) -> None:
        self.seen.attribute(owner, place.instruction.value)

    def load_inherited(self, place: Place, _super: object, cls: type, owner: object) -> None:
        self.seen.inherited(cls, owner, place.instruction.value)

    def store_attribute(self, place: Place, *operands: object) -> None:
        self.seen.store_attribute(operands[-1], place.instruction.value, operands[0])

    def load_item(self, _place: Place, owner: object, *parts: Any) -> None:
        key = slice(*parts) if len(parts) > 1 else parts[0]
        if not self.seen.special(owner, "__getitem__"):
            self.seen.item(owner, key)

    def store_item(self, _place: Place, *operands: Any) -> None:
        owner, key = operands[-2:]
        if not self.seen.special(owner, "__setitem__") and (held := self.seen.key(key)) is not ABSENT:
            if issubclass(type(owner), dict):
                self.seen.write(owner, "key", held, operands[0])
            elif type(key) in (int, bool):  # a slice or a tuple need not name one item
                self.seen.write(owner, "index", held, operands[0])
        if not steps.builtin_base(owner):
            self.seen.take_whole(operands[0], key)

    def contains(self, _place: Place, key: object, owner: object) -> None:
        if not self.seen.special(owner, "__contains__"):
            self.seen.contains(owner, key)

    def test_truth(self, place: Place, value: object) -> None:
        if not self.seen.special(value, "__bool__", "__len__"):
            is_users = owners.of_namespace(self.function.__globals__) in owners.USERS
            self.seen.measure(value, is_for_truth=is_users and place.instruction.name != "GET_LEN")
            if (_core.is_constant(value) or type(value) in (list, dict, set)) and not value:
                self.seen.note_use(Use.FOUND_UNSET, value)

    def walk(self, _place: Place, value: object) -> None:
        if not self.seen.special(value, "__iter__"):
            self.seen.take_whole(value, is_deep=False)

    def compute(self, place: Place, *operands: object) -> None:
        symbol, names = place.instruction.value, [_UNARY.get(place.instruction.name, "__format__")]
        if place.instruction.name == "BINARY_OP":
            forms = ("", "r", "i") if symbol.endswith("=") else ("", "r")
            names = [f"__{it}{_OPERATORS[symbol.removesuffix('=')]}__" for it in forms]
            self.seen.note_use(Use.COMPUTED_WITH, *operands)
        elif place.instruction.name == "COMPARE_OP":
            names = [f"__{it}__" for it in _COMPARISONS[symbol].split()]
            self.compare_identity(place, *operands)
            if symbol not in ("==", "!="):
                self.seen.note_use(Use.BOUNDED, *operands)
            elif not steps.is_same("key", *operands):
                self._found_outdated(operands)
        is_in_place = len(names) == 3 and steps.builtin_base(operands[0])
        if place.instruction.name == "COMPARE_OP" and all(map(steps.builtin_base, operands)):
            self.seen.compare(*operands)
        self.seen.take_whole(
            *(it for it in operands[bool(is_in_place) :] if not self.seen.special(it, *names))
        )

    def _found_outdated(self, operands: tuple[object, ...]) -> None:
        """Many places hold None or False, so of those only a read in this stretch can be the operand."""
        self.seen.note_use(Use.FOUND_OUTDATED, *(it for it in operands if not steps.is_empty(it)))
        for _, read in self.loaded:
            if not steps.is_empty(read.value) or any(it is read.value for it in operands):
                read.used_as |= {Use.FOUND_OUTDATED}

    def compare_identity(self, place: Place, *operands: Any) -> None:
        kind = type(operands[0])
        if steps.is_same("key", *operands):
            self.seen.note_use(Use.FOUND_UNSET, *operands)
        is_by_identity = place.instruction.name == "IS_OP" or is_equal_only_to_itself(operands[0])
        if is_by_identity and kind is type(operands[1]) and claim_of(operands[0]) in ("type", "layout"):
            for it in operands:
                self.seen.pin(it)

    def match_class(self, place: Place, subject: object, cls: type, names: tuple[str, ...]) -> None:
        if issubclass(self.seen.class_of(subject), cls):
            by_position = self.seen.look_up(cls, "__match_args__") if place.instruction.argument else ()
            self.seen.take_whole(by_position)
            for name in (
                *(() if by_position is ABSENT else by_position[: place.instruction.argument]),
                *names,
            ):
                self.seen.attribute(subject, name)

    def match_keys(self, _place: Place, subject: object, keys: tuple[object, ...]) -> None:
        for key in keys if issubclass(type(subject), dict | types.MappingProxyType) else ():
            self.seen.item(subject, key)

    def import_module(self, place: Place, level: int, _names: object) -> None:
        if self.namespace:
            self.seen.imported(place.instruction.value, level, self.namespace)

    def make_function(self, _place: Place) -> OnResult:
        return self.seen.note_made

    def give_back(self, _place: Place, value: object) -> None:
        if not self.is_invited:
            self.seen.take_whole(value)
        if take := self.seen.takers.get(self.function.__code__):
            take(value)

    def hash_keys(self, place: Place, *operands: object) -> None:
        self.seen.compare(*operands[:: 1 if "SET" in place.instruction.name else 2])

    def call(self, place: Place, *operands: Any) -> OnResult | None:
        names, (callee, *given) = place.keywords, (it for it in operands if it is not ABSENT)
        if given and bytecode.iterates_unseen(callee):
            self.walk(place, given[0])
        if place.instruction.name == "CALL_KW":
            names = given.pop()
        keywords = dict(zip(names, given[len(given) - len(names) :], strict=True))
        given = given[: len(given) - len(names)]
        if place.instruction.name == "CALL_FUNCTION_EX":
            self.seen.take_whole(*given, is_deep=False)
            keywords = given[1] if len(given) > 1 and type(given[1]) is dict else {}
            given = list(given[0]) if type(given[0]) in (tuple, list) else given[:1]
        if not calls.only_logs(callee, keywords):
            return self.seen.call(callee, given, keywords)
        for slot, read in self.loaded:
            read.uses -= slot >= place.end - place.operands
        return None


def _variable(place: Place) -> object:
    return _core.watched_slots(place.instruction.argument, place.instruction.argument + 1)[0]


def _handlers() -> dict[str, tuple[Callable[..., OnResult | None], int]]:
    """For each instruction: its method, and how many values it takes from the stack."""
    table: list[tuple[Callable[..., OnResult | None], int, str]] = [
        (Watcher.load_global, 0, "LOAD_GLOBAL LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS"),
        (Watcher.store_global, 1, "STORE_GLOBAL"),
        (Watcher.load_cell, 0, "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF"),
        (Watcher.store_cell, 1, "STORE_DEREF"),
        (Watcher.load_attribute, 1, "LOAD_ATTR IMPORT_FROM"),
        (Watcher.load_inherited, 3, "LOAD_SUPER_ATTR"),
        (Watcher.store_attribute, 2, "STORE_ATTR"),
        (Watcher.load_item, 2, "BINARY_SUBSCR"),
        (Watcher.load_item, 3, "BINARY_SLICE"),
        (Watcher.store_item, 3, "STORE_SUBSCR"),
        (Watcher.contains, 2, "CONTAINS_OP"),
        (Watcher.compare_identity, 2, "IS_OP"),
        (Watcher.compute, 2, "BINARY_OP COMPARE_OP FORMAT_WITH_SPEC"),
        (Watcher.compute, 1, f"FORMAT_SIMPLE FORMAT_VALUE CONVERT_VALUE {' '.join(_UNARY)}"),
        (Watcher.walk, 1, "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX"),
        (Watcher.walk, 1, "LIST_EXTEND SET_UPDATE DICT_UPDATE DICT_MERGE CHECK_EXC_MATCH"),
        (Watcher.hash_keys, 0, "BUILD_SET BUILD_MAP"),
        (Watcher.hash_keys, 1, "SET_ADD"),
        (Watcher.hash_keys, 2, "MAP_ADD"),
        (Watcher.test_truth, 1, "TO_BOOL UNARY_NOT GET_LEN JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP"),
        (Watcher.match_class, 3, "MATCH_CLASS"),
        (Watcher.match_keys, 2, "MATCH_KEYS"),
        (Watcher.import_module, 2, "IMPORT_NAME"),
        (Watcher.make_function, 0, "MAKE_FUNCTION"),
        (Watcher.give_back, 1, "RETURN_VALUE YIELD_VALUE"),
        (Watcher.call, 2, "CALL"),
        (Watcher.call, 3, "CALL_KW CALL_FUNCTION_EX"),
    ]
    if sys.version_info < (3, 13):  # later, TO_BOOL comes first
        jumps = (
            f"POP_JUMP_{way}IF_{it}" for way in ("", "FORWARD_", "BACKWARD_") for it in ("TRUE", "FALSE")
        )
        table.append((Watcher.test_truth, 1, " ".join(jumps)))
    return {name: (method, count) for method, count, names in table for name in names.split()}


_HANDLERS = _handlers()
_places: "weakref.WeakKeyDictionary[types.CodeType, dict[int, Place]]" = weakref.WeakKeyDictionary()


def _more_operands(it: Instruction) -> int:
    if it.name == "CALL_FUNCTION_EX":
        return 1 if sys.version_info >= (3, 14) else it.argument & 1
    if it.name == "FORMAT_VALUE":
        return int(bool(it.argument & 4))
    return {"CALL": 1, "CALL_KW": 1, "BUILD_SET": 1, "BUILD_MAP": 2}.get(it.name, 0) * (it.argument or 0)


def places_of(code: types.CodeType) -> dict[int, Place]:
    if (places := _places.get(code)) is not None:
        return places
    listed = list(bytecode.instructions(code))
    ends, targets = bytecode.stack_ends(code, listed), {it.value for it in listed if it.jumps}
    places, stretch, has_result = {}, 0, False
    keywords: tuple[str, ...] = ()
    for it, following in zip(listed, [*listed[1:], listed[-1]], strict=True):
        handle, count = _HANDLERS.get(it.name, (None, 0))
        stretch += it.start in targets
        if (handle or has_result) and it.start in ends:
            operands = count + _more_operands(it)
            places[it.start] = Place(it, handle, operands, ends[it.start], following.start, stretch, keywords)
        has_result = handle in (Watcher.call, Watcher.make_function)
        keywords = it.value if it.name == "KW_NAMES" else keywords if it.name == "PRECALL" else ()
        stretch += it.name.startswith(_BARRIERS)
    _places[code] = places
    return places
