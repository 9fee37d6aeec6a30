"""What a pin guards inside each kind of object."""

import array
import collections
import contextvars
import functools
import gc
import io
import os
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tripguard._engine import guards, steps
from tripguard._engine.kinds import ABSENT, Described, StepKind
from tripguard._engine.objects import Fields, SameFields, real_keys
from tripguard._library import arrays, changes
from tripguard._library.changes import Difference, Note
from tripguard._library.values import are_constants, require_constant_list
from tripguard._library.walk import Part, Walk
from tripguard._objects import bytecode, owners
from tripguard._objects.lookups import is_mutable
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
_WRAPPERS = {property: ("fget", "fset", "fdel"), staticmethod: ("__func__",), classmethod: ("__func__",)}
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__")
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


def _is_empty_cell(cell: types.CellType) -> bool:
    return cell == types.CellType()  # this never calls `__eq__` on the contents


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
        self._walk = walk
        self._ignore = ignore
        self._torch: Any = pytorch.adapter()
        self._opaque = _opaque_classes()
        self._members: dict[int, list[str]] = {}

    def __call__(self, part: Part) -> None:
        walk, value, kind = self._walk, part.value, type(part.value)
        if kind in weakref.ProxyTypes or issubclass(kind, self._opaque):
            return
        if is_mutable(kind) and walk.once(("class", id(kind))):
            walk.visit(walk.step(part, steps.Type(), kind))
        if issubclass(kind, type):
            self._class(part)
        elif kind is types.FunctionType:
            self._function(part)
        elif issubclass(kind, types.ModuleType):
            if not _is_installed(vars(value)):
                self._attributes(part, lambda name: not _is_dunder(name))
        elif kind is collections.OrderedDict and not value and not gc.get_referents(value):
            # A module has a dozen of these. Asking for their `__dict__` would make one for each.
            part.place.require(Note(part.path), guards.DictKeys((), None))
        else:
            self._contents(part)
            self._slots(part)
            self._attributes(part)

    def _visit(self, parent: Part, step: StepKind, value: object, path: str | None = None) -> None:
        self._walk.visit(self._walk.step(parent, step, value, path))

    def _as_a_whole(self, part: Part) -> Note:
        return self._walk.note(part)._replace(differ=changes.as_a_whole, covers=True)

    def _state(self, part: Part, read: Callable[[Any], Fields]) -> None:
        """Guard state that only a function can read. `read` is called on each check."""
        part.place.require(Note(part.path), guards.Predicate(SameFields(read, tuple(read(part.value)))))

    def _contents(self, part: Part) -> None:
        value, kind, path = part.value, type(part.value), part.path
        if issubclass(kind, dict):
            self._dict(part)
        elif issubclass(kind, list | tuple):
            self._sequence(part)
        elif issubclass(kind, set | frozenset) and are_constants(_tuple_of(value)):
            part.place.require(Note(path), guards.Members(frozenset(_tuple_of(value))))
        elif issubclass(kind, set | frozenset | collections.deque):
            self._visit(part, steps.Apply(_tuple_of), _tuple_of(value), path)
        elif kind is types.MappingProxyType:
            self._visit(part, steps.Apply(dict), dict(value), path)
        elif kind is types.CellType:
            self._cell(part)
        elif kind is contextvars.ContextVar:
            self._visit(part, steps.Apply(_context_value), _context_value(value), join(path, "get()"))
        elif issubclass(kind, weakref.ReferenceType):
            step = steps.Referent()
            self._walk.identify_only(self._walk.step(part, step, step.native()(value)))
        elif issubclass(kind, int | float | complex | str | bytes):
            base: Any = next(it for it in kind.__mro__ if it in (int, float, complex, str, bytes))
            self._visit(part, steps.Apply(base.__getnewargs__), base.__getnewargs__(value), path)
        elif pytorch.is_tensor(value):
            self._tensor(part)
        elif pytorch.is_array(value):
            self._state(part, arrays.array_state)
            if value.dtype.kind == "O":
                self._visit(part, steps.Apply(_flat_items), _flat_items(value), join(path, "flat"))
        elif issubclass(kind, bytearray | array.array | memoryview):
            self._state(part, _buffer_state)
        elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
            self._state(part, _random_state)
        elif self._torch is not None and issubclass(kind, self._torch.Generator):
            self._state(part, _generator_state)
        elif _is_numpy_generator(kind):
            self._state(part, _numpy_state)
        elif pytorch.is_module(value) and self._walk.once("global hooks"):
            home = self._torch.GLOBAL_HOOKS_HOME
            namespace = self._walk.step(part, steps.Constant(vars(home)), path=home.__name__)
            for name in self._torch.GLOBAL_HOOKS:
                self._visit(namespace, steps.DictItem(name), vars(home)[name], join(home.__name__, name))
        elif self._hides_references(value):
            self._visit(part, steps.Apply(gc.get_referents), gc.get_referents(value), path)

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
            require_constant_list(part.place, part.path, items)
            return
        note = Note(part.path, len(items), _of_length)
        if type(part.value).__len__ is base.__len__:
            part.place.require(note, guards.Length(len(items)))
        else:
            part.place.require(note, guards.Predicate(lambda it: base.__len__(it) == note.old))
        for index, item in enumerate(items):
            self._visit(part, (steps.ListItem if is_list else steps.TupleItem)(index), item)

    def _dict(self, part: Part, *, keys_are_names: bool = False) -> None:
        mapping, note = part.value, Note(part.path, keys_are_names=keys_are_names)
        keys = real_keys(mapping)
        is_ordered = issubclass(type(mapping), collections.OrderedDict)
        if not are_constants(keys):
            self._dict_by_position(part, is_ordered)
        elif keys and not keys_are_names and not is_ordered and are_constants(dict.values(mapping)):
            part.place.require(note, guards.DictKeys(keys, tuple(dict.values(mapping))))
        else:
            part.place.require(note, guards.DictKeys(keys, None))
            for step in (steps.DictItem(it) for it in keys if not keys_are_names or it not in self._ignore):
                self._visit(part, step, dict.__getitem__(mapping, step.key), note.below(step))

    def _dict_by_position(self, part: Part, is_ordered: bool) -> None:
        """For non-constant keys, which a guard must not keep alive: guards keys and values by position."""
        items = list(dict.items(part.value))
        size = Note(join(part.path, "__len__()"), len(items), _of_size, covers=True)
        part.place.require(size, guards.DictLength(len(items)))
        if is_ordered:
            index_of = {id(key): index for index, (key, _) in enumerate(items)}
            order = tuple(index_of[id(key)] for key in real_keys(part.value))
            note = Note(join(part.path, "keys()"), Described("another order"), changes.as_a_whole)
            part.place.require(note, guards.Ordered(order))
        for index, (key, value) in enumerate(items):
            self._visit(part, steps.DictKeyAt(index), key, join(part.path, f"keys()[{index}]"))
            self._visit(part, steps.DictValueAt(index), value, spell(part.path, steps.Item(describe(key))))

    def _cell(self, part: Part) -> None:
        if _is_empty_cell(part.value):
            note = Note(part.path, ABSENT, lambda at, old, cell: [Difference(at, old, cell.cell_contents)])
            part.place.require(note, guards.Predicate(_is_empty_cell))
        else:
            self._visit(part, steps.Attribute("cell_contents"), part.value.cell_contents, part.path)

    def _tensor(self, part: Part) -> None:
        tensor, path, torch = part.value, part.path, self._torch
        part.place.require(Note(path), torch.metadata_guard(tensor))
        if pointer := torch.pointer_guard(tensor):
            part.place.require(Note(path), pointer)
        elif torch.sparse_parts(tensor):
            self._state(part, torch.sparse_parts)
        if "grad" not in self._ignore and torch.keeps_grad(tensor):
            self._visit(part, steps.Grad(), steps.Grad().native()(tensor))
        for name in torch.TENSOR_HOOKS:
            if name in self._ignore:
                continue
            step = torch.hooks_step(name)
            hooks = self._walk.step(part, step, step.native()(tensor), join(path, name))
            if hooks.value:
                self._walk.visit(hooks)
            else:  # the dict stays behind when the last hook is removed
                hooks.place.require(Note(hooks.path), guards.Empty(True))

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

    def _slots(self, part: Part) -> None:
        for name in self._fields(type(part.value)):
            step, path = steps.GenericAttribute(name), join(part.path, name)
            try:
                value = step.native()(part.value)
            except LookupError:
                note = Note(
                    path, ABSENT, lambda at, old, it, step=step: [Difference(at, old, step.native()(it))]
                )
                part.place.require(note, guards.Predicate(functools.partial(_lacks_slot, name)))
            else:
                self._visit(part, step, value, path)

    def _attributes(self, part: Part, wanted: Callable[[str], bool] | None = None) -> None:
        # Each thread has a dict of its own in a thread-local object.
        is_local = issubclass(type(part.value), threading.local)
        step = steps.Attribute("__dict__") if is_local else _INSTANCE_DICT
        try:
            found = step.native()(part.value)
        except LookupError:
            return
        namespace = self._walk.step(part, step, found, part.path)
        if not all(type(name) is str for name in found):
            self._walk.visit(namespace._replace(path=join(part.path, "__dict__")))
            return
        registries = self._torch.REGISTRIES if pytorch.is_module(part.value) else ()
        for name, value in self._names(namespace, self._ignore | _BOOKKEEPING):
            if name in registries and type(value) in (dict, collections.OrderedDict):
                # Its items are named as `named_parameters()` names them.
                registry = self._walk.step(namespace, steps.DictItem(name), value, join(part.path, name))
                registry.place.require(self._as_a_whole(registry), guards.Type(id(type(value))))
                self._dict(registry._replace(path=part.path), keys_are_names=True)
            elif wanted is None or wanted(name):
                self._visit(namespace, steps.DictItem(name), value, join(part.path, name))

    def _names(self, namespace: Part, ignored: frozenset[str]) -> list[tuple[str, Any]]:
        """Guard against new names in the namespace, and return the items that still need guards."""
        items = [(name, value) for name, value in dict.items(namespace.value) if name not in ignored]
        allowed = ignored.union(name for name, _ in items)
        namespace.place.require(Note(namespace.path), guards.KeysWithin(allowed))
        return items

    def _class(self, part: Part) -> None:
        kind, walk = part.value, self._walk
        if not is_mutable(kind):
            return
        for name in ("__name__", "__qualname__"):
            self._visit(part, steps.Attribute(name), getattr(kind, name))
        mro = walk.step(part, steps.TypeMro(), kind.__mro__)
        mro.place.require(self._as_a_whole(mro), guards.Length(len(kind.__mro__)))
        for index, base in enumerate(kind.__mro__[1:], 1):
            self._visit(mro, steps.TupleItem(index), base)
        namespace = walk.step(part, steps.TypeDict(), steps.TypeDict().native()(kind), part.path)
        is_installed = _is_installed_class(kind)
        for name, value in self._names(namespace, self._ignore | _CLASS_BOOKKEEPING):
            member = walk.step(namespace, steps.DictItem(name), value, join(part.path, name))
            is_code = type(value) is types.FunctionType or type(value) in _WRAPPERS
            is_fixed = is_installed or _is_dunder(name) or type(value) is types.MemberDescriptorType
            if is_code and is_installed and name not in _ENTRY_POINTS:
                self._installed_method(member)
            elif is_fixed and not is_code:
                walk.identify_only(member)
            else:
                walk.visit(member)

    def _installed_method(self, part: Part) -> None:
        walk, value = self._walk, part.value
        if type(value) is types.FunctionType and not _is_installed(value.__globals__):
            walk.visit(part)  # the program has patched the class
            return
        walk.identify_only(part)
        if type(value) is types.FunctionType:
            walk.identify_only(walk.step(part, steps.Code(), value.__code__))
        for name in _WRAPPERS.get(type(value), ())[:1]:
            inner = walk.step(part, steps.Attribute(name), getattr(value, name))
            self._installed_method(inner)

    def _function(self, part: Part) -> None:
        function, walk = part.value, self._walk
        walk.identify_only(walk.step(part, steps.Code(), function.__code__))
        for name in _FUNCTION_FIELDS:
            self._visit(part, steps.Attribute(name), getattr(function, name))
        if function.__closure__ is not None:
            closure = walk.step(part, steps.Closure())
            for index, name in enumerate(function.__code__.co_freevars):
                if name not in self._ignore:
                    path = join(part.path, f"__closure__.{name}")
                    self._cell(walk.step(closure, steps.TupleItem(index), function.__closure__[index], path))
        is_installed = _is_installed(function.__globals__)
        if not is_installed:
            self._attributes(part)
        for chain in bytecode.global_reads(function.__code__):
            if self._ignore.isdisjoint(chain) and walk.once(("global", id(function.__globals__), chain)):
                self._global(part, chain, is_installed)
        if not is_installed and (names := _environment_reads(function.__code__)):
            process = walk.step(part, steps.Constant(None), path="os.environ")
            self._state(process, lambda _: [(name, os.environ.get(name)) for name in names])

    def _global(self, function: Part, chain: tuple[str, ...], is_installed: bool) -> None:
        walk, name = self._walk, chain[0]
        path = join(function.path, f"__globals__.{name}")
        for home in ("__globals__", "__builtins__"):
            namespace = walk.step(
                function, steps.Attribute(home), getattr(function.value, home), function.path
            )
            if name in namespace.value:
                break
            note = Note(path, ABSENT, lambda at, old, now: [Difference(at, old, now[chain[0]])])
            namespace.place.require(note, guards.DictHas(False, name))
        else:
            return
        part = walk.step(namespace, steps.DictItem(name), namespace.value[name], path)
        # Of a module, only what the function names is guarded.
        for name in chain[1:]:
            if not issubclass(type(part.value), types.ModuleType) or name not in vars(part.value):
                break
            walk.identify_only(part)
            is_installed = is_installed or _is_installed(vars(part.value))
            inside = walk.step(part, _INSTANCE_DICT, vars(part.value), part.path)
            part = walk.step(inside, steps.DictItem(name), inside.value[name], join(part.path, name))
        if is_installed or _is_foreign(part.value):
            walk.identify_only(part)
        else:
            walk.visit(part)


def _is_foreign(value: Any) -> bool:
    """A module, or an installed class or function, that the program's code has imported."""
    if type(value) is types.FunctionType:
        return _is_installed(value.__globals__)
    if issubclass(type(value), type):
        return _is_installed_class(value)
    return issubclass(type(value), types.ModuleType)


def _lacks_slot(name: str, value: object) -> bool:
    try:
        object.__getattribute__(value, name)
    except AttributeError:
        return True
    return False


def _flat_items(objects: Any) -> tuple[object, ...]:
    return tuple(objects.flat)


def _of_size(path: str, old: int, mapping: Any) -> list[Difference]:
    return [Difference(path, old, dict.__len__(mapping))]


def _numpy_state(generator: Any) -> Fields:
    source = getattr(generator, "bit_generator", generator)
    state = source.get_state(legacy=False) if hasattr(source, "get_state") else source.state
    return (("state", arrays.digest(repr(_listed(state)).encode())),)


def _listed(state: Any) -> object:
    if isinstance(state, dict):
        return {name: _listed(it) for name, it in state.items()}
    return state.tolist() if pytorch.is_array(state) else state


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
