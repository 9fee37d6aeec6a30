"""Guards the answer to a comparison with a string, and not the string.

Dynamo puts no guard on a string until something asks for its value. These handlers answer without asking. Any
other use asks, and so gets stock's guard.
"""

import dis
import functools
import operator
from collections.abc import Callable
from typing import Any

from torch._dynamo import guards
from torch._dynamo.source import AttrSource
from torch._dynamo.variables import ConstantVariable, LambdaVariable, ListVariable, TupleVariable, lazy

from tripguard._dynamo.hooks import survey
from tripguard._dynamo.hooks.patches import PASS
from tripguard._dynamo.recompiles.history import Miss

_METHODS = ("startswith", "endswith")
# Each takes the string and a constant. A guard names one by its key, which it also shows.
_QUESTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "{} == {!r}": operator.eq,
    "{} in {!r}": lambda text, options: text in options,
    "{1!r} in {0}": operator.contains,
    "{}.startswith({!r})": str.startswith,
    "{}.endswith({!r})": str.endswith,
}


def gives(question: str, constant: object, answer: bool, text: object) -> bool:
    return type(text) is str and _QUESTIONS[question](text, constant) is answer


def ANSWER(builder: Any, guard: Any, question: str, constant: object, answer: bool) -> None:
    """Dynamo knows a guard's kind by this name."""
    words = f"{'' if answer else 'not '}({question.format(builder.arg_ref(guard), constant)})"
    explanation = survey.explanation(guards.get_verbose_code_parts(words, guard), guard.user_stack)
    test = functools.partial(gives, question, constant, answer)
    builder.get_guard_manager(guard).add_lambda_guard(test, *explanation)


def wrap(miss: Miss, maker: Any, value: str) -> Any:
    if not maker.allow_lazy_constant:  # Dynamo is about to read it
        miss.met[maker.source.name] = hash(value)
        miss.attempt.read_strings.add(maker.source.name)
    return PASS


def is_unread(variable: Any, *kinds: type) -> bool:
    """Whether Dynamo has yet to look at the value of this constant."""
    return (
        type(variable) is lazy.LazyConstantVariable
        and not variable.is_realized()
        and variable.peek_type() in kinds
    )


def _is_general(miss: Miss, variable: Any) -> bool:
    return is_unread(variable, str) and miss.keeps_changing(variable.source.name, hash(variable.peek_value()))


def _constant(variable: Any) -> Any:
    """A string, or a tuple or frozenset of them, now with guards of stock's. None for anything else."""
    variable = variable.realize()
    is_literal = variable.source is None and variable.python_type() in (set, frozenset)
    is_plain = isinstance(variable, ConstantVariable) or type(variable) in (TupleVariable, ListVariable)
    if not is_plain and not is_literal:
        return None
    value: Any = variable.as_python_constant() if variable.is_python_constant() else None
    if type(value) in (tuple, list, set, frozenset) and all(type(it) is str for it in value):
        return tuple(value) if type(value) in (tuple, list) else frozenset(value)
    return value if type(value) is str else None


def _answer(miss: Miss, variable: Any, question: str, constant: object) -> bool:
    answer, source = _QUESTIONS[question](variable.peek_value(), constant), variable.source
    if answer and _QUESTIONS[question] is operator.eq:  # that is the value
        guards.install_guard(source.make_guard(guards.GuardBuilder.CONSTANT_MATCH))
    else:
        create = functools.partial(ANSWER, question=question, constant=constant, answer=answer)
        guards.install_guard(source.make_guard(create))
        miss.attempt.chosen[source.name] = lambda: source.name not in miss.attempt.read_strings
    return bool(answer)


def _compare(miss: Miss, tx: Any, instruction: Any, _stock: Any) -> bool:
    for text, other in (tx.stack[-2:], tx.stack[:-3:-1]) if instruction.argval in ("==", "!=") else ():
        if _is_general(miss, text) and type(constant := _constant(other)) is str and is_unread(text, str):
            tx.popn(2)
            is_equal = _answer(miss, text, "{} == {!r}", constant)
            tx.push(ConstantVariable.create(is_equal == (instruction.argval == "==")))
            return True
    return False


def _contains(miss: Miss, tx: Any, instruction: Any, _stock: Any) -> bool:
    left, right = tx.stack[-2:]
    for text, other, question in ((left, right, "{} in {!r}"), (right, left, "{1!r} in {0}")):
        constant = _constant(other) if _is_general(miss, text) else None
        if constant is not None and (text is left or type(constant) is str) and is_unread(text, str):
            tx.popn(2)
            tx.push(ConstantVariable.create(_answer(miss, text, question, constant) != instruction.argval))
            return True
    return False


def _test_truth(miss: Miss, tx: Any, _instruction: Any, _stock: Any) -> bool:
    if _is_general(miss, tx.stack[-1]):
        tx.push(ConstantVariable.create(not _answer(miss, tx.pop(), "{} == {!r}", "")))
    return False  # stock's handler goes on with the answer


def _test_for_none(miss: Miss, tx: Any, instruction: Any, _stock: Any) -> bool:
    """Any string gives the same answer, so stock's handler goes on with another one."""
    is_a_jump, last = instruction.opname != "IS_OP", tx.stack[-1]
    position = -1 if is_a_jump else -2
    is_of_none = is_a_jump or (last.is_realized() and last.is_constant_none())
    if is_of_none and _is_general(miss, tx.stack[position]):
        tx.stack[position].python_type()  # this guards it
        tx.stack[position] = ConstantVariable.create("")
    return False


def load_method(tx: Any, instruction: Any, stock: Any, like: Any, call: Callable[..., Any]) -> None:
    """Load a method that `call` traces. Stock's handler loads that of `like`, as this Python lays it out."""
    owner, depth = tx.pop(), len(tx.stack)
    tx.push(like)
    stock(tx, instruction)
    position = next(it for it in range(depth, len(tx.stack)) if type(tx.stack[it]).__name__ != "NullVariable")
    tx.stack[position] = LambdaVariable(call, source=AttrSource(owner.source, instruction.argval))


def _load_attribute(miss: Miss, tx: Any, instruction: Any, stock: Any) -> bool:
    if (name := instruction.argval) not in _METHODS or not _is_general(miss, text := tx.stack[-1]):
        return False

    def call(*args: Any, **kwargs: Any) -> Any:
        constant = _constant(args[0]) if len(args) == 1 and not kwargs else None
        if constant is None or args[0].python_type() not in (str, tuple) or text.is_realized():
            return text.call_method(tx.output.current_tx, name, list(args), kwargs)
        return ConstantVariable.create(_answer(miss, text, f"{{}}.{name}({{!r}})", constant))

    load_method(tx, instruction, stock, ConstantVariable.create(""), call)
    return True


def by_opcode(handlers: dict[str, Any]) -> dict[int, Any]:
    """Each key lists names of instructions, of which this Python may have only some."""
    pairs = ((dis.opmap.get(name, 256), it) for names, it in handlers.items() for name in names.split())
    return {opcode: it for opcode, it in pairs if opcode < 256}


def _jumps(*conditions: str) -> str:
    return " ".join(f"POP_JUMP_{way}IF_{it}" for way in ("", "FORWARD_", "BACKWARD_") for it in conditions)


HANDLERS = by_opcode(
    {
        "COMPARE_OP": _compare,
        "CONTAINS_OP": _contains,
        f"UNARY_NOT {_jumps('TRUE', 'FALSE')}": _test_truth,
        f"IS_OP {_jumps('NONE', 'NOT_NONE')}": _test_for_none,
        "LOAD_ATTR LOAD_METHOD": _load_attribute,
    }
)
