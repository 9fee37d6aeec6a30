"""Lets a trace add to a list, deque or set, or store into a dict, with no guard on what is already there.

Dynamo gets a stand-in that has no contents. These handlers note each write, to be replayed alone after the
graph, and look up single keys. If anything else asks for the contents, the trace starts again as on stock.
"""

import collections
import functools
import operator
from typing import Any

from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, DictGetItemSource
from torch._dynamo.variables import (
    ConstantVariable,
    ConstDictVariable,
    ListVariable,
    SetVariable,
    SymNodeVariable,
    TupleVariable,
    VariableTracker,
    dicts,
)
from torch._dynamo.variables.lazy import LazyVariableTracker
from torch._dynamo.variables.lists import DequeVariable

from tripguard._dynamo.assumptions import assumed
from tripguard._dynamo.hooks.patches import PASS
from tripguard._dynamo.recompiles.history import Miss, current
from tripguard._dynamo.recompiles.strings import by_opcode, is_unread, load_method
from tripguard._dynamo.runtime.trampolines import never_compile

_VARIABLES: dict[Any, Any] = {list: ListVariable, collections.deque: DequeVariable, dict: ConstDictVariable}
_VARIABLES[set] = SetVariable
_VARIABLES[collections.OrderedDict] = getattr(dicts, "OrderedDictVariable", None)  # older releases lack it
KINDS = frozenset(map(id, _VARIABLES))
_DICTS = (dict, collections.OrderedDict)
_CONTENTS = ("items", "original_items", "maxlen")
_KEYS = (str, int)
_MOST_BACK_OFFS = 3


class _Replay:
    """Dynamo replays writes to a list as `old[:] = new`. This takes the place of `old`."""

    @never_compile
    def __setitem__(self, _all: slice, writes: list[tuple[Any, ...]]) -> None:
        for container, *write in writes:
            if len(write) == 2:
                operator.setitem(container, *write)
            else:
                container.add(*write) if type(container) is set else container.append(*write)


replay = _Replay()


def _read(variable: Any) -> Any:
    miss = current.get()
    assert miss is not None
    # Each back-off costs a trace, so after a few we stop trying containers one by one.
    miss.back_offs += 1
    refused = miss.attempt.written.values() if miss.back_offs >= _MOST_BACK_OFFS else ()
    miss.back_off([it.source.name for it in (variable, *(it.variable for it in refused))])


@functools.cache
def _stand_in_class(base: Any) -> type:
    members: dict[str, Any] = {it: property(_read) for it in _CONTENTS}
    # Dynamo asks this of many values, and must hear that it is no constant. Its message has a `repr`.
    members |= {
        it: getattr(VariableTracker, it) for it in ("as_python_constant", "is_python_constant", "__repr__")
    }
    return type(base)(base.__name__, (base,), members)  # type: ignore[no-any-return]


class _Container:
    def __init__(self, variable: Any, value: Any) -> None:
        self.variable, self.value = variable, value
        self.items: dict[object, Any] | None = {}
        """Of a dict: what has been read or stored under each key. None after a store under an unknown key."""


def wrap(miss: Miss, maker: Any, value: Any) -> Any:
    source, kind = maker.source, type(value)
    if kind is collections.OrderedDict and vars(value):  # an attribute could hide a method
        return PASS
    last_key = next(reversed(value), None) if kind in _DICTS else None
    if not miss.keeps_changing(source.name, hash((len(value), type(last_key) in _KEYS and last_key))):
        return PASS
    variable = _VARIABLES[kind]({} if kind in _DICTS else [], source=source)
    variable.__class__ = _stand_in_class(_VARIABLES[kind])
    maker.install_guards(GuardBuilder.TYPE_MATCH)
    miss.attempt.written[id(variable)] = _Container(variable, value)
    miss.attempt.chosen[source.name] = lambda: True
    return maker.tx.output.side_effects.track_mutable(value, variable)


def _container(miss: Miss, variable: Any, *kinds: type) -> _Container | None:
    if type(variable) is LazyVariableTracker and (variable.is_realized() or variable.peek_type() in kinds):
        variable = variable.realize()
    found = miss.attempt.written.get(id(variable))
    return found if found and type(found.value) in kinds else None


def _write(miss: Miss, tx: Any, container: _Container, *write: Any) -> Any:
    attempt, effects = miss.attempt, tx.output.side_effects
    if attempt.writes is None:
        source = AttrSource(tx.import_source(__name__), "replay")
        attempt.writes = effects.track_mutable([], ListVariable([], source=source))
    effects.mutation(attempt.writes)
    attempt.writes.items.append(TupleVariable([container.variable, *write]))
    # The trace has not shown this write to any other container, so it must stay another.
    assumed().searched_for.add((container.variable.source, type(container.value)))
    return ConstantVariable.create(None)


def _append(miss: Miss, tx: Any, container: _Container, item: Any, /) -> Any:
    return _write(miss, tx, container, item)


def _extend(miss: Miss, tx: Any, container: _Container, items: Any, /) -> Any:
    if type(items := items.realize()) not in (ListVariable, TupleVariable):
        _read(container.variable)
    for item in items.items:
        _write(miss, tx, container, item)
    return ConstantVariable.create(None)


def _add(miss: Miss, tx: Any, container: _Container, item: Any, /) -> Any:
    if not _is_open_key(miss, item) and _known_key(item) is None:
        _read(container.variable)
    return _write(miss, tx, container, item)


def _get(_miss: Miss, tx: Any, container: _Container, key: Any, default: Any = None, /) -> Any:
    options = _item(tx, container, key), default, ConstantVariable.create(None)
    return next(it for it in options if it is not None)


_SEQUENCES = (list, collections.deque)
_METHODS: dict[str, Any] = {
    "append": (_append, _SEQUENCES),
    "extend": (_extend, _SEQUENCES),
    "add": (_add, (set,)),
    "get": (_get, _DICTS),
}


def _load_attribute(miss: Miss, tx: Any, instruction: Any, stock: Any) -> bool:
    method, kinds = _METHODS.get(instruction.argval, (None, ()))
    if not kinds or (container := _container(miss, tx.stack[-1], *kinds)) is None:
        return False
    like = ConstDictVariable({}) if dict in kinds else _VARIABLES[kinds[0]]([])
    # Wrong arguments make the trace fail, and so start again as on stock.
    load_method(tx, instruction, stock, like, functools.partial(method, miss, tx, container))
    return True


def _known_key(key: Any) -> Any:
    """None unless the key is a string or an int, whose value now has a guard."""
    key = key.realize()
    return key.value if isinstance(key, ConstantVariable) and type(key.value) in _KEYS else None


def _is_open_key(miss: Miss, key: Any) -> bool:
    """Whether the key is a string or a number whose value needs no guard."""
    if is_unread(key, *_KEYS) and miss.keeps_changing(key.source.name, hash(key.peek_value())):
        key.python_type()  # this guards it
        return True
    return type(key.realize()) is SymNodeVariable


def _item(tx: Any, container: _Container, key: Any) -> Any:
    """What the dict has under a key, or None."""
    source, key = container.variable.source, _known_key(key)
    if container.items is None or key is None:
        return _read(container.variable)
    if key not in container.items:
        is_there = key in container.value
        guard = GuardBuilder.DICT_CONTAINS if is_there else GuardBuilder.DICT_NOT_CONTAINS
        install_guard(source.make_guard(functools.partial(guard, key=key)))
        item = DictGetItemSource(source, key)
        container.items[key] = VariableTracker.build(tx, container.value[key], item) if is_there else None
    return container.items[key]


def _store(miss: Miss, tx: Any, _instruction: Any, _stock: Any) -> bool:
    if (container := _container(miss, tx.stack[-2], *_DICTS)) is None:
        return False
    value, _, key = tx.popn(3)
    if _is_open_key(miss, key):
        container.items = None
    elif (known := _known_key(key)) is None:
        _read(container.variable)
    elif container.items is not None:
        container.items[known] = value
    _write(miss, tx, container, key, value)
    return True


def _operate(miss: Miss, tx: Any, instruction: Any, _stock: Any) -> bool:
    if instruction.arg == _ADD_IN_PLACE and (container := _container(miss, tx.stack[-2], *_SEQUENCES)):
        _extend(miss, tx, container, tx.pop())
        return True
    is_subscript = instruction.opname == "BINARY_SUBSCR" or instruction.arg == _SUBSCRIPT
    if not is_subscript or (container := _container(miss, tx.stack[-2], *_DICTS)) is None:
        return False
    found = _item(tx, container, tx.popn(2)[1])
    tx.push(_read(container.variable) if found is None else found)
    return True


def _contains(miss: Miss, tx: Any, instruction: Any, _stock: Any) -> bool:
    if (container := _container(miss, tx.stack[-1], *_DICTS)) is None:
        return False
    is_there = _item(tx, container, tx.popn(2)[0]) is not None
    tx.push(ConstantVariable.create(is_there != instruction.argval))
    return True


# The arguments of BINARY_OP for `a += b` and, from CPython 3.14, for `a[b]`.
_ADD_IN_PLACE, _SUBSCRIPT = 13, 26
HANDLERS = by_opcode(
    {
        "LOAD_ATTR LOAD_METHOD": _load_attribute,
        "STORE_SUBSCR": _store,
        "BINARY_SUBSCR BINARY_OP": _operate,
        "CONTAINS_OP": _contains,
    }
)
