"""Removes the temporary lists from the bytecode that runs after a graph.

Dynamo packs the stack and the locals into lists, reorders those, and unpacks them for the function that
resumes. That is a dozen lists for a graph break, a few for a return, and what each holds is known beforehand.
So the bytecode is run here on a model of the stack. Real values go into local variables, and a list is built
only if a real instruction takes it. A variable is deleted just when the stack would have let go of its value,
so nothing lives any longer.
"""

import dataclasses
import dis
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo.bytecode_transformation import create_instruction

_WITH_A_RESULT = {
    *("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF", "LOAD_CLOSURE", "LOAD_ATTR", "BUILD_TUPLE", "BUILD_MAP"),
    *("BINARY_OP", "BINARY_SUBSCR", "BINARY_SLICE", "BUILD_SLICE", "CALL", "CALL_KW", "CALL_FUNCTION_EX"),
}
_WITH_NO_RESULT = {
    *("STORE_FAST", "DELETE_FAST", "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "RETURN_VALUE"),
    *("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"),
}
_PART_OF_A_CALL = ("KW_NAMES", "PRECALL")
_NULL = object()


class _UnknownError(Exception):
    """The bytecode does something that the model does not cover."""


@dataclasses.dataclass(eq=False)
class _Constant:
    value: Any


@dataclasses.dataclass(eq=False)
class _Value:
    """A value in the variable `name`, or else a list of `items` that has not been built."""

    name: str | None = None
    items: list[Any] | None = None


def _items(value: object) -> list[Any] | None:
    return value.items if isinstance(value, _Value) else None


def _variables(values: list[Any], inside: tuple[_Value, ...] = ()) -> Iterator[str]:
    for value in values:
        if any(value is it for it in inside):
            raise _UnknownError  # a list that holds itself
        if isinstance(value, _Value):
            yield from [value.name] if value.name else _variables(value.items or [], (*inside, value))


class _Model:
    def __init__(self, new_variable: Callable[[], str]) -> None:
        self.code: list[Any] = []
        self._new_variable = new_variable
        self._bound: list[str] = []
        self._free: list[str] = []
        self._held_back: list[Any] = []
        self._stack: list[Any] = [_Value(self._store())]

    def run(self, instruction: Any) -> None:
        if instruction.opname in _PART_OF_A_CALL:
            self._held_back.append(instruction)
        elif not (self._moves(instruction) or self._edits_a_list(instruction)):
            self._emit(instruction)
        if instruction.opname != "RETURN_VALUE":
            self._release()

    def _pop(self, count: int) -> list[Any]:
        if count > len(self._stack):
            raise _UnknownError
        return [self._stack.pop() for _ in range(count)][::-1]

    def _moves(self, instruction: Any) -> bool:
        stack, number = self._stack, instruction.arg
        match instruction.opname:
            case "NOP":
                pass
            case "LOAD_CONST":
                stack.append(_Constant(instruction.argval))
            case "PUSH_NULL":
                stack.append(_NULL)
            case "POP_TOP":
                self._pop(1)
            case "COPY":
                top = self._pop(number)
                stack += [*top, top[0]]
            case "SWAP":
                top = self._pop(number)
                top[0], top[-1] = top[-1], top[0]
                stack += top
            case "BUILD_LIST":
                stack.append(_Value(items=self._pop(number)))
            case "BUILD_SLICE" if all(isinstance(it, _Constant) for it in stack[-number:]):
                stack.append(_Constant(slice(*(it.value for it in self._pop(number)))))
            case "LIST_APPEND" | "LIST_EXTEND":
                target, *between, added = self._pop(number + 1)
                more = [added] if instruction.opname == "LIST_APPEND" else _items(added)
                if (items := _items(target)) is None or more is None:
                    raise _UnknownError
                items += more
                stack += [target, *between]
            case _:
                return False
        return True

    def _edits_a_list(self, instruction: Any) -> bool:
        """Model a subscript of an unbuilt list by a constant. False if the instruction is anything else."""
        name = instruction.opname
        if name == "BINARY_OP" and sys.version_info >= (3, 14) and instruction.arg == _subscript_operator():
            name = "BINARY_SUBSCR"
        action, _, form = name.partition("_")
        if form not in ("SUBSCR", "SLICE") or action == "BUILD":
            return False
        count = 2 + (form == "SLICE") + (action == "STORE")
        *stored, target = (operands := self._pop(count))[: 1 + (action == "STORE")]
        items, keys = _items(target), operands[len(stored) + 1 :]
        if items is None or not all(isinstance(it, _Constant) for it in keys):
            self._stack += operands
            return False
        key = slice(keys[0].value, keys[1].value) if form == "SLICE" else keys[0].value
        if action == "BINARY":
            self._stack.append(_Value(items=items[key]) if isinstance(key, slice) else items[key])
        elif action == "DELETE":
            del items[key]
        elif not isinstance(key, slice):
            items[key] = stored[0]
        elif (more := _items(stored[0])) is not None:
            items[key] = more
        else:
            self._stack += operands
            return False
        return True

    def _emit(self, instruction: Any) -> None:
        name = instruction.opname
        has_low_bit = name == "LOAD_GLOBAL" or (name == "LOAD_ATTR" and sys.version_info >= (3, 12))
        pushes_null = has_low_bit and bool((instruction.arg or 0) & 1)
        if name not in _WITH_A_RESULT | _WITH_NO_RESULT or (pushes_null and name != "LOAD_GLOBAL"):
            raise _UnknownError
        if pushes_null:
            instruction = dataclasses.replace(instruction, arg=0)
        sequence, self._held_back = [*self._held_back, instruction], []
        effect = sum(
            dis.stack_effect(it.opcode, it.arg or 0 if it.opcode >= dis.HAVE_ARGUMENT else None)
            for it in sequence
        )
        operands = self._pop(1 if name == "RETURN_VALUE" else (name in _WITH_A_RESULT) - effect)
        for operand in operands:
            self._build(operand)
        # Park variables on the stack during a call: if it raises, a traceback keeps variables but not that.
        parked = list(dict.fromkeys(_variables(self._stack))) if name.startswith("CALL") else []
        self.code += [create_instruction("LOAD_FAST", argval=it) for it in parked]
        for operand in operands:
            self._load(operand)
        self._release()
        self.code += [*(create_instruction("DELETE_FAST", argval=it) for it in parked), *sequence]
        if name in _WITH_A_RESULT:
            results = [_Value(self._store()), *[_NULL] * pushes_null]
            self._stack += results if sys.version_info >= (3, 13) else results[::-1]
        self.code += [create_instruction("STORE_FAST", argval=it) for it in reversed(parked)]

    def _build(self, value: Any) -> None:
        if (items := _items(value)) is not None:
            for item in items:
                self._build(item)
            for item in items:
                self._load(item)
            self.code.append(create_instruction("BUILD_LIST", arg=len(items)))
            value.name, value.items = self._store(), None

    def _load(self, value: Any) -> None:
        if value is _NULL:
            self.code.append(create_instruction("PUSH_NULL"))
        elif isinstance(value, _Value):
            self.code.append(create_instruction("LOAD_FAST", argval=value.name))
        elif type(key := value.value) is slice:  # among its constants, a slice makes code unhashable on 3.11
            self.code += [
                create_instruction("LOAD_CONST", argval=it) for it in (key.start, key.stop, key.step)
            ]
            self.code.append(create_instruction("BUILD_SLICE", arg=3))
        else:
            self.code.append(create_instruction("LOAD_CONST", argval=key))

    def _store(self) -> str:
        self._bound.append(name := self._free.pop() if self._free else self._new_variable())
        self.code.append(create_instruction("STORE_FAST", argval=name))
        return name

    def _release(self) -> None:
        held = set(_variables(self._stack))
        for name in [it for it in self._bound if it not in held]:
            self._bound.remove(name)
            self._free.append(name)
            uses = [index for index, it in enumerate(self.code) if it.argval is name]
            if [self.code[it].opname for it in uses[-2:]] == ["STORE_FAST", "LOAD_FAST"] and all(
                it.opname == "DELETE_FAST" for it in self.code[uses[-2] + 1 : uses[-1]]
            ):
                del self.code[uses[-1]], self.code[uses[-2]]  # the value can just stay on the stack
            else:
                self.code.append(create_instruction("DELETE_FAST", argval=name))


def _subscript_operator() -> int:
    return [symbol for _, symbol in dis._nb_ops].index("[]")  # type: ignore[attr-defined]


def without_temporary_lists(instructions: list[Any], new_variable: Callable[[], str]) -> list[Any] | None:
    """Rewrite instructions that start with one value on the stack and end in a return. None if it cannot."""
    model = _Model(new_variable)
    try:
        for instruction in instructions:
            if instruction.exn_tab_entry is not None:
                return None
            model.run(instruction)
    except _UnknownError:
        return None
    return model.code
