"""What a pin guards inside each kind of object."""

import array
import collections
import contextvars
import functools
import gc
import io
import json
import os
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tripguard._engine import guards, steps
from tripguard._engine.kinds import ABSENT, Described, GuardKind
from tripguard._engine.objects import Fields, SameFields, real_keys
from tripguard._library import arrays, changes
from tripguard._library.changes import Difference, Note, WeakValue
from tripguard._library.parts import Part
from tripguard._library.values import are_constants, require_constant_list
from tripguard._library.walk import Walk
from tripguard._objects import bytecode, owners
from tripguard._objects.lookups import FROZEN_DICTS, is_mutable
from tripguard._phrases.spelling import join, spell
from tripguard._phrases.values import describe
from tripguard._torch import pytorch

# Python and its libraries write these to a class lazily. They do not affect behaviour.
_CLASS_BOOKKEEPING = {"__dict__", "__weakref__", "__slotnames__", "_abc_impl", "_value2member_map_"}
_CLASS_BOOKKEEPING |= {"__annotations__", "__annotations_cache__", "__annotate_func__"}
# Likewise: set on a module that has warned, and on an `enum.Flag` that has been inverted.
_BOOKKEEPING = frozenset(("__warningregistry__", "_inverted_"))
# The methods of an installed class whose defaults, closure and globals are guarded too.
_ENTRY_POINTS = ("forward", "__call__")
_WRAPPERS = {property: "fget", staticmethod: "__func__", classmethod: "__func__"}
_CELL_CONTENTS = steps.Attribute("cell_contents")
_INSTANCE_DICT = steps.InstanceDict()


def _is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def _opaque_classes() -> tuple[type, ...]:
    """Classes whose instances are guarded by identity only: their contents change constantly, or never."""
    logging = sys.modules.get("logging")
    logs = () if logging is None else (logging.Logger, logging.Handler)
    frames = (types.FrameType, types.TracebackType, types.GeneratorType, types.CoroutineType)
    return (*logs, *frames, io.IOBase, threading.Thread, types.CodeType, types.BuiltinFunctionType)


def _context_value(variable: contextvars.ContextVar[Any]) -> tuple[object, ...]:
    try:
        return (variable.get(),)
    except LookupError:
        return ()


def _random_state(generator: random.Random) -> Fields:
    return (("getstate()", hash(random.Random.getstate(generator))),)


def _generator_state(generator: object) -> Fields:
    return (("get_state()", arrays.digest(pytorch.required().generator_state(generator))),)


def _buffer_state(buffer: Any) -> Fields:
    with memoryview(buffer) as view:
        return (("format", view.format), ("nbytes", view.nbytes), ("data", arrays.digest(view.tobytes())))


def _tuple_of(container: Any) -> tuple[object, ...]:
    base: Any = next(it for it in (set, frozenset, collections.deque) if issubclass(type(container), it))
    return tuple(base.__iter__(container))


def _of_length(path: str, old: int, value: Any) -> Iterator[Difference]:
    """Lists the appended items. A removed item is reported by its own guard."""
    base: Any = list if issubclass(type(value), list) else tuple
    return (Difference(f"{path}[{i}]", ABSENT, it) for i, it in enumerate(base.__iter__(value)) if i >= old)


class ObjectGuards:
    def __init__(self, walk: Walk, ignore: frozenset[str]) -> None:
        self._visit, self._identify, self._once = walk.visit, walk.identify, walk.once
        self._ignore = ignore
        self._torch: Any = pytorch.adapter()
        self._opaque = _opaque_classes()
        self._members: dict[int, list[str]] = {}

    def __call__(self, part: Part) -> None:
        value, kind = part.value, type(part.value)
        if kind in weakref.ProxyTypes or issubclass(kind, self._opaque):
            return
        if is_mutable(kind) and self._once(("class", id(kind))):
            self._visit(part.fetch(steps.Type()))
        if issubclass(kind, type):
            self._class(part)
        elif kind is types.FunctionType:
            self._function(part)
        elif issubclass(kind, types.ModuleType):
            if not _is_installed(vars(value)):
                self._attributes(part, lambda name: not _is_dunder(name))
        elif kind is collections.OrderedDict and not value and not gc.get_referents(value):
            # A module has a dozen of these. Asking for their `__dict__` would make one for each.
            part.require(guards.DictKeys((), None))
        else:
            self._contents(part)
            for name in self._fields(kind):
                self._field(part, steps.GenericAttribute(name), join(part.path, name))
            self._attributes(part)

    def _through(self, part: Part, read: Callable[[Any], object], path: str | None = None) -> None:
        """Guard what `read` gives of the value. It is called on each check."""
        self._visit(part.fetch(steps.Apply(read), path or part.path))

    def _contents(self, part: Part) -> None:
        value, kind = part.value, type(part.value)
        if issubclass(kind, dict):
            self._dict(part)
        elif issubclass(kind, list | tuple):
            self._sequence(part)
        elif issubclass(kind, set | frozenset) and are_constants(_tuple_of(value)):
            part.require(guards.Members(frozenset(_tuple_of(value))))
        elif issubclass(kind, set | frozenset | collections.deque):
            self._through(part, _tuple_of)
        elif kind is types.MappingProxyType:
            self._through(part, dict)
        elif issubclass(kind, FROZEN_DICTS):
            self._through(part, lambda it: dict(FROZEN_DICTS[0].items(it)))
        elif kind is types.CellType:
            self._field(part, _CELL_CONTENTS, part.path)
        elif kind is contextvars.ContextVar:
            self._through(part, _context_value, join(part.path, "get()"))
        elif issubclass(kind, weakref.ReferenceType):
            self._identify(part.fetch(steps.Referent()))
        elif issubclass(kind, int | float | complex | str | bytes):
            base: Any = next(it for it in kind.__mro__ if it in (int, float, complex, str, bytes))
            self._through(part, base.__getnewargs__)
        elif pytorch.is_tensor(value):
            self._tensor(part)
        elif pytorch.is_array(value):
            _require_state(part, arrays.array_state)
            if value.dtype.kind == "O":
                self._through(part, lambda it: tuple(it.flat), join(part.path, "flat"))
        elif issubclass(kind, bytearray | array.array | memoryview):
            _require_state(part, _buffer_state)
        elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
            _require_state(part, _random_state)
        elif self._torch is not None and issubclass(kind, self._torch.Generator):
            _require_state(part, _generator_state)
        elif _is_numpy_generator(kind):
            _require_state(part, _numpy_state)
        elif pytorch.is_module(value) and self._once("global hooks"):
            for hooks in part.global_hooks():
                self._visit(hooks)
        elif self._hides_references(value):
            self._through(part, gc.get_referents)

    def _hides_references(self, value: object) -> bool:
        """True for views, iterators and the like: they allow no weakref, so their referents are guarded."""
        kind = type(value)
        is_bare = not (is_mutable(kind) or kind.__weakrefoffset__ or kind.__dictoffset__)
        return is_bare and not self._fields(kind) and bool(gc.get_referents(value))

    def _sequence(self, part: Part) -> None:
        is_list = issubclass(type(part.value), list)
        base: Any = list if is_list else tuple
        items = list(base.__iter__(part.value))
        if type(part.value) is list and are_constants(items):
            require_constant_list(part)
            return
        length, is_plain = len(items), type(part.value).__len__ is base.__len__
        guard = guards.Length(length) if is_plain else guards.Predicate(lambda it: base.__len__(it) == length)
        part.require(guard, length, _of_length)
        for index, item in enumerate(items):
            self._visit(part.step((steps.ListItem if is_list else steps.TupleItem)(index), item))

    def _dict(self, part: Part, *, keys_are_names: bool = False) -> None:
        mapping, note = part.value, Note(part.path, keys_are_names=keys_are_names)
        keys = real_keys(mapping)
        is_ordered = issubclass(type(mapping), collections.OrderedDict)
        if not are_constants(keys):
            self._dict_by_position(part, is_ordered)
        elif keys and not keys_are_names and not is_ordered and are_constants(dict.values(mapping)):
            part.require(guards.DictKeys(keys, tuple(dict.values(mapping))))
        else:
            part.place.require(note, guards.DictKeys(keys, None))
            for step in (steps.DictItem(it) for it in keys if not keys_are_names or it not in self._ignore):
                self._visit(part.step(step, dict.__getitem__(mapping, step.key), note.below(step)))

    def _dict_by_position(self, part: Part, is_ordered: bool) -> None:
        """For non-constant keys, which a guard must not keep alive: guards keys and values by position."""
        items, size = list(dict.items(part.value)), part.named(join(part.path, "__len__()"))
        size.require(guards.DictLength(len(items)), len(items), _of_size, covers=True)
        keys = part.named(join(part.path, "keys()"))
        if is_ordered:
            index_of = {id(key): index for index, (key, _) in enumerate(items)}
            order = tuple(index_of[id(key)] for key in real_keys(part.value))
            keys.require(guards.Ordered(order), Described("another order"), changes.as_a_whole)
        for index, (key, value) in enumerate(items):
            self._visit(part.step(steps.DictKeyAt(index), key, f"{keys.path}[{index}]"))
            path = spell(part.path, steps.Item(describe(key)))
            self._visit(part.step(steps.DictValueAt(index), value, path))

    def _tensor(self, part: Part) -> None:
        tensor, torch = part.value, self._torch
        part.require(torch.metadata_guard(tensor))
        if pointer := torch.pointer_guard(tensor):
            part.require(pointer)
        elif torch.sparse_parts(tensor):
            _require_state(part, torch.sparse_parts)
        if "grad" not in self._ignore and torch.keeps_grad(tensor):
            self._visit(part.fetch(steps.Grad()))
        for name in (it for it in torch.TENSOR_HOOKS if it not in self._ignore):
            hooks = part.fetch(torch.hooks_step(name), join(part.path, name))
            if hooks.value:
                self._visit(hooks)
            else:  # the dict stays behind when the last hook is removed
                hooks.require(guards.Empty(True))

    def _fields(self, kind: type) -> list[str]:
        """`__slots__`, and the fields of C classes such as `partial` and `defaultdict`."""
        if id(kind) not in self._members:
            visible = {name: it for base in reversed(kind.__mro__) for name, it in vars(base).items()}
            self._members[id(kind)] = [
                name
                for name, it in visible.items()
                if type(it) is types.MemberDescriptorType
                and name not in (*self._ignore, "__dict__", "__weakref__", "__doc__")
                and not name.endswith("offset__")
            ]
        return self._members[id(kind)]

    def _field(self, owner: Part, step: steps.Attribute, path: str) -> None:
        """Guard a slot or the contents of a cell, or else that it stays empty."""
        if _is_empty(step.attribute, owner.value):
            guard, read = guards.Predicate(functools.partial(_is_empty, step.attribute)), step.native()
            owner.named(path).require(guard, ABSENT, lambda at, old, it: [Difference(at, old, read(it))])
        else:
            self._visit(owner.fetch(step, path))

    def _attributes(self, part: Part, wanted: Callable[[str], bool] | None = None) -> None:
        # Each thread has a dict of its own in a thread-local object.
        is_local = issubclass(type(part.value), threading.local)
        try:
            namespace = part.fetch(steps.Attribute("__dict__") if is_local else _INSTANCE_DICT, part.path)
        except LookupError:
            return
        if not all(type(name) is str for name in namespace.value):
            self._visit(namespace.named(join(part.path, "__dict__")))
            return
        registries = self._torch.REGISTRIES if pytorch.is_module(part.value) else ()
        for name, value in _names(namespace, self._ignore | _BOOKKEEPING):
            if name in registries and type(value) in (dict, collections.OrderedDict):
                # Its items are named as `named_parameters()` names them.
                _require_whole(registry := namespace.member(name), guards.Type(id(type(value))))
                self._dict(registry.named(part.path), keys_are_names=True)
            elif wanted is None or wanted(name):
                self._visit(namespace.member(name))

    def _class(self, part: Part) -> None:
        if not is_mutable(kind := part.value):
            return
        for name in ("__name__", "__qualname__"):
            self._visit(part.attribute(name))
        _require_whole(mro := part.fetch(steps.TypeMro()), guards.Length(len(mro.value)))
        for index in range(1, len(mro.value)):
            self._visit(mro.fetch(steps.TupleItem(index)))
        namespace, is_installed = part.fetch(steps.TypeDict(), part.path), _is_installed_class(kind)
        for name, value in _names(namespace, self._ignore | _CLASS_BOOKKEEPING):
            is_code = type(value) is types.FunctionType or type(value) in _WRAPPERS
            is_fixed = is_installed or _is_dunder(name) or type(value) is types.MemberDescriptorType
            if is_code and is_installed and name not in _ENTRY_POINTS:
                self._installed_method(namespace.member(name))
            elif is_fixed and not is_code:
                self._identify(namespace.member(name))
            else:
                self._visit(namespace.member(name))

    def _installed_method(self, part: Part) -> None:
        kind = type(part.value)
        if kind is types.FunctionType and not _is_installed(part.value.__globals__):
            self._visit(part)  # the program has patched the class
            return
        self._identify(part)
        if kind is types.FunctionType:
            self._identify(part.fetch(steps.Code()))
        elif kind in _WRAPPERS:
            self._installed_method(part.attribute(_WRAPPERS[kind]))

    def _function(self, part: Part) -> None:
        function, code = part.value, part.value.__code__
        self._identify(part.fetch(steps.Code()))
        for name in ("__defaults__", "__kwdefaults__"):
            self._visit(part.attribute(name))
        for index, name in enumerate(code.co_freevars):
            if name not in self._ignore:
                path = join(part.path, f"__closure__.{name}")
                cell = part.fetch(steps.Closure()).fetch(steps.TupleItem(index), path)
                self._field(cell, _CELL_CONTENTS, path)
        is_installed = _is_installed(function.__globals__)
        if not is_installed:
            self._attributes(part)
        for chain in bytecode.global_reads(code):
            if self._ignore.isdisjoint(chain) and self._once(("global", id(function.__globals__), chain)):
                self._global(part, chain, is_installed)
        if not is_installed and (names := _environment_reads(code)):
            process = part.fetch(steps.Constant(None), "os.environ")
            _require_state(process, lambda _: [(name, os.environ.get(name)) for name in names])

    def _global(self, function: Part, chain: tuple[str, ...], is_installed: bool) -> None:
        name, path = chain[0], join(function.path, f"__globals__.{chain[0]}")
        for home in ("__globals__", "__builtins__"):
            namespace = function.fetch(steps.Attribute(home), function.path).named(path)
            if name in namespace.value:
                break
            guard = guards.DictHas(False, name)
            namespace.require(guard, ABSENT, lambda at, old, now: [Difference(at, old, now[chain[0]])])
        else:
            return
        part = namespace.step(steps.DictItem(name), namespace.value[name], path)
        # Of a module, only what the function names is guarded.
        for name in chain[1:]:
            if not issubclass(type(part.value), types.ModuleType) or name not in vars(part.value):
                break
            self._identify(part)
            is_installed = is_installed or _is_installed(vars(part.value))
            part = part.step(_INSTANCE_DICT, vars(part.value), part.path).member(name)
        if is_installed or _is_foreign(part.value):
            self._identify(part)
        else:
            self._visit(part)


def _require_state(part: Part, read: Callable[[Any], Fields]) -> None:
    """Guard state that only a function can read. `read` is called on each check."""
    part.require(guards.Predicate(SameFields(read, tuple(read(part.value)))))


def _require_whole(part: Part, guard: GuardKind) -> None:
    """If this guard fails, the value is reported as replaced."""
    part.require(guard, WeakValue(part.value), changes.as_a_whole, covers=True)


def _names(namespace: Part, ignored: frozenset[str]) -> list[tuple[str, Any]]:
    """Guard against new names in the namespace, and return the items that still need guards."""
    items = [(name, value) for name, value in dict.items(namespace.value) if name not in ignored]
    namespace.require(guards.KeysWithin(ignored.union(name for name, _ in items)))
    return items


def _is_foreign(value: Any) -> bool:
    """A module, or an installed class or function, that the program's code has imported."""
    if type(value) is types.FunctionType:
        return _is_installed(value.__globals__)
    if issubclass(type(value), type):
        return _is_installed_class(value)
    return issubclass(type(value), types.ModuleType)


def _is_empty(field: str, value: object) -> bool:
    try:
        object.__getattribute__(value, field)
    except (AttributeError, ValueError):  # a cell raises the second
        return True
    return False


def _of_size(path: str, old: int, mapping: Any) -> list[Difference]:
    return [Difference(path, old, dict.__len__(mapping))]


def _numpy_state(generator: Any) -> Fields:
    source = getattr(generator, "bit_generator", generator)
    state = source.get_state(legacy=False) if hasattr(source, "get_state") else source.state
    text = json.dumps(state, default=lambda it: it.tolist() if pytorch.is_array(it) else repr(it))
    return (("state", arrays.digest(text.encode())),)


def _is_numpy_generator(kind: type) -> bool:
    generators = sys.modules.get("numpy.random")
    names = ("Generator", "RandomState", "BitGenerator")
    return generators is not None and issubclass(kind, tuple(getattr(generators, it) for it in names))


def _is_installed(namespace: dict[str, object]) -> bool:
    return owners.of_namespace(namespace) is not owners.Owner.PROGRAM


def _is_installed_class(kind: type) -> bool:
    return owners.of_class(kind) is not owners.Owner.PROGRAM


def _environment_reads(code: types.CodeType) -> list[str]:
    """If the code reads environment variables, each of its strings that could name one."""
    if not any({"environ", "getenv"}.intersection(chain[:2]) for chain in bytecode.global_reads(code)):
        return []
    inner = (it for part in code.co_consts if type(part) is types.CodeType for it in _environment_reads(part))
    return [*(it for it in code.co_consts if type(it) is str and it.isidentifier()), *inner]
