"""Follows the loads of untraced code through the live objects. It runs none of the user's code.

A chain that starts at a global or a cell is followed exactly. An object that the code takes whole, as an
argument or into a local variable, could turn up anywhere. So each attribute that any of the code loads from
an unknown object is looked up on it too. That finds more than will run, which can only cost a recompile.
"""

import argparse
import collections
import contextvars
import enum
import functools
import importlib.util
import re
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from tripguard import _core
from tripguard._dynamo.strict.rules.backend_settings import is_group_of_switches, refused_precisions
from tripguard._dynamo.strict.rules.reach.paths import FEW_ITEMS, OPERATORS, Fact, Path, contents
from tripguard._dynamo.strict.rules.reach.reads import Chain, Link, reads_of
from tripguard._objects import owners
from tripguard._objects.lookups import ABSENT, instance_dict, is_mutable, lookup, members, mro

MOST_FACTS = 5000
_Links = tuple[Link, ...]
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace, threading.local)
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    torch._library.utils.Kernel: ("func",),
}
# Classes of the standard library's that keep their state in one attribute.
_HOLDERS: dict[type, str] = {
    collections.UserDict: "data",
    collections.UserList: "data",
    collections.ChainMap: "maps",
    threading.Event: "_flag",
}
_DEEPEST = 150  # steps in a path, which guards follow by recursion
_CONTAINERS = (dict, list, set, collections.deque, collections.UserDict, collections.UserList)
_SWITCH = re.compile(r"torch\.(backends\.[\w.]+|get_float32_matmul_precision|is_anomaly_enabled)")
_GETTER = re.compile(r"(?!_|set_).*(_enabled|_allowed|_precision)")
# What Python, or autograd, calls without a load of its name.
_OF_INSTANCES = ("call", "getitem", "iter", "len", "bool", "contains", "enter", "exit")
_ARITHMETIC = ("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "matmul", "rmatmul", "float", "int")
_OF_CLASSES = ("__new__", "__init__", "__post_init__", "forward", "setup_context", "backward")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


class Walk:
    def __init__(self, ran: Iterable[types.CodeType] = ()) -> None:
        self.operators: dict[Any, bool] = {}
        """PyTorch's operators that the code can call. The caller marks those that it has dealt with."""
        self.builtins: set[str] = set()
        """The names of the C functions that it can call."""
        self.environment: set[str] = set()
        """The environment variables that it may read."""
        self._is_too_deep = False
        self.codes = set(ran)
        """Of the functions that are known to have run."""
        self.is_cut_short = False
        self.all_facts: list[Fact] = []
        self._facts_given = 0
        self._pending: collections.deque[Callable[[], object]] = collections.deque()
        self._first: dict[int, Path] = {}
        self._steps: dict[tuple[int, str, object], Path] = {}
        self._done: set[tuple[object, ...]] = set()
        self._loose_objects: list[Path] = []
        self._loose_loads: list[tuple[_Links, bool]] = []
        self._stores_on_self: list[tuple[str, _Links, bool]] = []
        """By the qualified name of the class."""
        self._own_state: set[tuple[int, object]] = set()
        self._own_containers: set[int] = set()
        self._large_dicts: list[Path] = []
        self._texts: set[str] = set()
        self._users_texts: set[str] = set()
        """The strings in the user's code, and those among the values met."""
        self._computes_attribute_names = self._computes_variable_names = self._matches_classes = False
        self._functions: set[types.CodeType] = set()

    def start_at(self, value: object, *links: Link) -> None:
        if links and isinstance(value, type):
            self._loosen(self._root(value))
        self._follow(self._root(value), links)
        self._finish()

    def start_at_fields(self, holder: object, *names: str) -> None:
        """For an object of PyTorch's that holds rules."""
        for name in names:
            self._follow(self._step(self._root(holder), "attribute", name), ())
        self._finish()

    def note_update(self, value: object, chain: Chain, if_container: bool) -> None:
        """For a store that has run, through a local variable with this value."""
        self._store(Path(value), chain.links, if_container)

    def new_facts(self) -> list[Fact]:
        """Those since the last call."""
        start, self._facts_given = self._facts_given, len(self.all_facts)
        return self.all_facts[start:]

    def has_reached(self, code: types.CodeType) -> bool:
        return code in self._functions

    def facts(self) -> list[Fact]:
        """Less those about the code's own counters and caches."""
        for name, links, if_container in self._stores_on_self:
            for path in self._loose_objects:
                cls = path.value if isinstance(path.value, type) else type(path.value)
                if any(it.__qualname__ == name for it in mro(cls)):
                    self._store(path, links, if_container)
        if not self._own_state and not self._own_containers:
            return self.all_facts
        return [
            it
            for it in self.all_facts
            if not any(map(self._is_own_state, it.path.lineage())) and not self._is_filled(it)
        ]

    def _is_own_state(self, path: Path) -> bool:
        owner = path.parent and (path.parent.parent if path.parent.step == "dict" else path.parent)
        if id(path.value) in self._own_containers:
            return True
        return owner is not None and path.step != "dict" and (id(owner.value), path.key) in self._own_state

    def _is_filled(self, fact: Fact) -> bool:
        return fact.claim == "lacks" and self._is_own_state(Path(None, fact.path, "key", fact.detail))

    def _finish(self) -> None:
        while True:
            while self._pending and len(self.all_facts) < MOST_FACTS:
                self._pending.popleft()()
            self.is_cut_short |= bool(self._pending)
            self._pending.clear()
            for table in [] if self.is_cut_short else self._large_dicts:
                self._pick_items(table)
            if not self.is_cut_short:
                self._guess_names()
            if not self._pending:
                self.is_cut_short |= self._is_too_deep
                return

    def _guess_names(self) -> None:
        """Where the user's code computes a name, any string that it can reach may be that name."""
        if self._computes_attribute_names:
            for text in sorted(filter(str.isidentifier, self._users_texts)):
                self._add_loose_load((("attribute", text),))
        if self._computes_variable_names:
            self.environment |= set(filter(_is_variable_name, self._users_texts))

    def _once(self, *key: object) -> bool:
        return key not in self._done and not self._done.add(key)  # type: ignore[func-returns-value]

    def _root(self, value: object) -> Path:
        return self._steps.setdefault((id(value), "root", None), Path(value))

    def _step(self, path: Path, step: Any, key: object = None) -> Path:
        if (known := self._steps.get((id(path), step, key))) is None:
            known = self._steps[id(path), step, key] = path.then(step, key)
        return known

    def _claim(self, path: Path, claim: Any, detail: object = None) -> None:
        if (path.parent or claim not in ("same", "type")) and self._once(id(path), claim, detail):
            self.all_facts.append(Fact(path, claim, detail))

    def _follow(self, path: Path, links: _Links) -> None:
        if path.depth > _DEEPEST:
            self._is_too_deep = True
        elif self._once(id(path), links):
            self._pending.append(functools.partial(self._load, path, links))

    # Loads.

    def _load(self, path: Path, links: _Links) -> None:
        value, kind = path.value, type(path.value)
        if issubclass(kind, OPERATORS):
            self._claim(path, "same")
            self.operators.setdefault(value, False)
        elif not links or (_core.is_constant(value) and not issubclass(kind, type | tuple)):
            self._take_whole(path)
        elif links[0][0] == "item" and kind in (dict, collections.OrderedDict, collections.defaultdict):
            self._claim(path, "type")
            self._item(path, links[0][1], links[1:])
        elif links[0][0] == "item" or issubclass(
            kind, (dict, list, tuple, set, frozenset, contextvars.ContextVar)
        ):
            self._take_whole(path)
            if links[0][0] == "attribute" and owners.is_users(kind.__module__):
                self._attribute(path, str(links[0][1]), links[1:])
        else:
            self._attribute(path, str(links[0][1]), links[1:])

    def _item(self, table: Path, key: object, links: _Links) -> None:
        if issubclass(type(key), torch.Tensor):  # a guard's keys are compared with `==`
            return
        if dict.__contains__(table.value, key):
            self._follow(self._step(table, "key", key), links)
        else:
            self._claim(table, "lacks", key)

    def _attribute(self, path: Path, name: str, links: _Links, *, is_guess: bool = False) -> None:
        value, kind = path.value, type(path.value)
        if issubclass(kind, types.ModuleType):
            self._module_attribute(path, name, links, is_guess)
        elif issubclass(kind, type):
            self._claim(path, "same")
            self._class_attribute(self._root(value), value, name, links, is_guess)
            if owners.is_users(kind.__module__):
                self._class_attribute(self._root(value), kind, name, links, is_guess=True)
        elif name == "__class__":
            self._claim(path, "type")
            self._follow(self._root(kind), links)
        elif _is_open(kind.__module__) or issubclass(kind, (*_NAMESPACES, types.FunctionType)):
            self._instance_attribute(path, name, links, is_guess)
        else:
            self._take_whole(path)

    def _module_attribute(self, path: Path, name: str, links: _Links, is_guess: bool) -> None:
        module = path.value
        self._claim(path, "same")
        if isinstance(module, torch._ops._Ops | torch._ops._OpNamespace):
            if hasattr(module, name):
                self._follow(self._root(getattr(module, name)), links)
        elif _is_open(vars(module).get("__name__")) or vars(module).get("__name__") == "torch.backends":
            if name in vars(module) or not is_guess:
                self._item(self._root(vars(module)), name, links)
            self.builtins.add(name)

    def _class_attribute(self, owner: Path, cls: type, name: str, links: _Links, is_guess: bool) -> None:
        if not is_mutable(cls) or not _is_open(cls.__module__) or (name.startswith("__") and links):
            return
        found = lookup(cls, name)
        if found is ABSENT:
            if not is_guess:
                self._claim(self._root(cls), "lacks", name)
            return
        self._follow(self._step(self._root(cls), "lookup", name), links)
        if isinstance(found, (types.FunctionType, *_PARTS)):
            self._loosen(owner)  # it becomes `self`
            for base in mro(cls)[1:]:  # for `super()`
                if name in members(base) and owners.is_users(base.__module__):
                    self._follow(self._step(self._root(base), "lookup", name), ())

    def _instance_attribute(self, path: Path, name: str, links: _Links, is_guess: bool) -> None:
        value, cls = path.value, type(path.value)
        found, own = lookup(cls, name), instance_dict(value)
        self._claim(path, "type")
        if issubclass(cls, torch.Tensor | enum.Enum):
            self._claim(path, "same")
        if isinstance(lookup(cls, "__getattribute__"), types.FunctionType):
            self._class_attribute(path, cls, "__getattribute__", (), is_guess=True)
            self._users_texts.add(name)
        if issubclass(cls, tuple(_HOLDERS)):
            self._held(path)
        if issubclass(cls, threading.local) or isinstance(found, types.MemberDescriptorType):
            if lookup(cls, "__getattr__") is ABSENT and not isinstance(found, property):
                if hasattr(value, name):
                    self._follow(self._step(path, "attribute", name), links)
                elif not is_guess:
                    self._claim(path, "lacks", name)
            return
        attributes = self._step(path, "dict") if type(own) is dict else None
        if name == "__dict__":
            self._all_attributes(path, attributes, links)
            return
        if attributes and not hasattr(type(found), "__set__"):
            if name in own:
                self._follow(self._step(attributes, "key", name), links)
                return
            if found is not ABSENT or not is_guess:
                self._claim(attributes, "lacks", name)
        self._class_attribute(path, cls, name, links, is_guess)
        if found is ABSENT and attributes and issubclass(cls, torch.nn.Module):
            for table in (it for it in _MODULE_TABLES if name in own.get(it, ())):
                self._item(self._step(attributes, "key", table), name, links)
        elif found is ABSENT and not is_guess:
            self._class_attribute(path, cls, "__getattr__", (), is_guess=True)

    def _all_attributes(self, path: Path, attributes: Path | None, links: _Links) -> None:
        if attributes:
            self._follow(attributes, links)
        else:
            for name in getattr(type(path.value), "__dataclass_fields__", ()):
                self._instance_attribute(path, name, (), is_guess=True)

    def _held(self, path: Path) -> None:
        name = next(it for cls, it in _HOLDERS.items() if issubclass(type(path.value), cls))
        self._claim(path, "type")
        self._item(self._step(path, "dict"), name, ())

    def _take_whole(self, path: Path) -> None:
        value, kind = path.value, type(path.value)
        if issubclass(kind, type | types.ModuleType | enum.Enum):
            self._claim(path, "same")
            if not issubclass(kind, enum.Enum):
                self._take_class_or_module(self._root(value))
        elif _core.is_constant(value) or (kind is set and _core.is_constant(frozenset(value))):
            self._claim(path, "exact")
            self._users_texts.update(it for it in (value if kind is tuple else [value]) if type(it) is str)
        elif text := contents(value):
            self._claim(path, "contents", text)
        elif kind not in _PARTS and self._was_met(path):
            self._claim(path, "same")  # its contents are guarded along the first way to it
        elif kind is types.FunctionType:
            self._function(path)
        elif kind in _PARTS:
            self._claim(path, "type")
            for name in _PARTS[kind]:
                self._follow(self._step(path, "attribute", name), ())
        elif issubclass(kind, dict | list | tuple):
            self._container(path)
        elif kind is contextvars.ContextVar:
            self._claim(path, "same")
            self._follow(self._step(self._step(path, "attribute", "get"), "call"), ())
        elif kind is weakref.ref:
            self._claim(path, "type")
            self._follow(self._step(path, "call"), ())
        elif issubclass(kind, tuple(_HOLDERS)):
            self._held(path)
            self._loosen(path)
        elif issubclass(kind, torch.Tensor) or not (
            _is_open(kind.__module__) or issubclass(kind, _NAMESPACES)
        ):
            self._claim(path, "same")
            if kind is types.BuiltinFunctionType:
                self.builtins.add(value.__name__)
            elif kind in (set, collections.deque):
                self._claim(path, "length", len(value))
        else:
            self._claim(path, "type")
            self._loosen(path)

    def _was_met(self, path: Path) -> bool:
        """On another way. A root does not count, since no guard holds it in its place."""
        if path.parent:
            self._first.setdefault(id(path.value), path)
        return self._first.get(id(path.value), path) is not path

    def _take_class_or_module(self, path: Path) -> None:
        value = path.value
        if not owners.is_users(value.__module__ if isinstance(value, type) else vars(value).get("__name__")):
            return
        self._loosen(path)
        if isinstance(value, type):
            for name in _OF_CLASSES:
                self._class_attribute(path, value, name, (), is_guess=True)
            if type(names := lookup(value, "__match_args__")) is tuple and self._matches_classes:
                for name in names:
                    self._add_loose_load((("attribute", name),))

    def _container(self, path: Path) -> None:
        value = path.value
        self._claim(path, "type")
        if owners.is_users(type(value).__module__):
            self._loosen(path)
        if type(value) is list and len(value) > FEW_ITEMS and _core.is_constant(tuple(value)):
            self._claim(path, "exact")
        elif not isinstance(value, dict):
            count = (list if isinstance(value, list) else tuple).__len__(value)
            self._claim(path, "length", count)
            for index in range(count):
                self._follow(self._step(path, "index", index), ())
        elif dict.__len__(value) > FEW_ITEMS:
            self._large_dicts.append(path)
        else:
            keys = tuple(dict.keys(value))
            self._claim(path, "keys" if _core.is_constant(keys) else "length", len(keys))
            for key in keys:
                self._item(path, key, ())

    def _pick_items(self, table: Path) -> None:
        """Of a registry: what the code names, and what has run."""
        for key, value in dict.items(table.value):
            has_run = type(value) is types.FunctionType and value.__code__ in self.codes
            if has_run or (type(key) is str and key in self._texts) or _core.is_constant(value):
                self._item(table, key, ())

    def _loosen(self, path: Path) -> None:
        if not self._once(id(path), "loose"):
            return
        self._loose_objects.append(path)
        for links, is_guess in self._loose_loads:
            self._guess(path, links, is_guess)
        if not isinstance(path.value, type | types.ModuleType):
            for name in _OF_INSTANCES + _ARITHMETIC * owners.is_users(type(path.value).__module__):
                self._class_attribute(path, type(path.value), f"__{name}__", (), is_guess=True)

    def _guess(self, path: Path, links: _Links, is_guess: bool) -> None:
        name, kind = str(links[0][1]), type(path.value)
        # Any object's whole dict is too much to guess at, so that is only for records.
        is_record = issubclass(kind, _NAMESPACES) or lookup(kind, "__dataclass_fields__") is not ABSENT
        if not name.startswith("__") or (
            name == "__dict__" and (is_record or (links[1:] and links[1][0] == "item"))
        ):
            self._pending.append(functools.partial(self._attribute, path, name, links[1:], is_guess=is_guess))

    # Functions.

    def _function(self, path: Path) -> None:
        function = path.value
        self._claim(path, "code")
        owner = function.__globals__.get("__name__")
        if not _is_open(owner) or (function.__name__ == "__getattr__" and _is_torch_api(owner)):
            # A wrapper of PyTorch's, or of the standard library's, may hold a function that is worth
            # following.
            for _, cell in self._cells(path):
                if _is_open_callable(cell.value):
                    self._follow(cell, ())
            return
        self._functions |= _codes_in(function.__code__)
        if path.parent and owners.is_users(owner):
            self._claim(self._step(path, "attribute", "__globals__"), "same")
        for name in ("__defaults__", "__kwdefaults__"):
            self._follow(self._step(path, "attribute", name), ())
        reads, cells = reads_of(function.__code__), dict(self._cells(path))
        self._texts |= reads.texts
        for chain in reads.loaded:
            self._start(chain, function, cells)
        for name in sorted(reads.operators):
            if lookup(torch.Tensor, name) is not ABSENT:
                self._follow(self._step(self._root(torch.Tensor), "lookup", name), ())
        if owners.is_users(owner):
            self._users_texts |= reads.texts
            self._computes_attribute_names |= reads.computes_names
            self._matches_classes |= reads.matches_classes
            # A setter that the walk has only guessed at must not make a setting look like a cache.
            for chain in reads.updated | (reads.assigned if function.__code__ in self.codes else set()):
                self._start_store(chain, function, cells, if_container=False)
            for chain in reads.changed:
                self._start_store(chain, function, cells, if_container=True)

    def _cells(self, function: Path) -> Iterator[tuple[str, Path]]:
        for index, name in enumerate(function.value.__code__.co_freevars):
            cell = self._step(self._step(function, "attribute", "__closure__"), "index", index)
            if cell.value != types.CellType():
                yield name, self._step(cell, "attribute", "cell_contents")

    def _start(self, chain: Chain, function: Any, cells: dict[str, Path]) -> None:
        names = {chain.name, *(key for _, key in chain.links)}
        texts = reads_of(function.__code__).texts
        namespace = function.__globals__
        is_users = owners.is_users(namespace.get("__name__"))
        if names & {"environ", "getenv"}:
            self.environment |= {it for it in texts if it.isidentifier()}
            self._computes_variable_names |= is_users and not any(map(_is_variable_name, texts))
        if chain.name in ("getattr", "hasattr"):
            for text in sorted(filter(str.isidentifier, texts)):
                self._add_loose_load((("attribute", text),), is_guess=False)
        if chain.start == "global":
            if is_users:
                self._switch(namespace.get(chain.name), chain.links)
            if chain.name in namespace or is_users:
                self._item(self._root(namespace), chain.name, chain.links)
        elif chain.start == "cell":
            if chain.name in cells:
                self._follow(cells[chain.name], chain.links)
        elif chain.start == "import":
            name = importlib.util.resolve_name(chain.name, namespace.get("__package__"))
            if name in sys.modules and _is_open(name):
                self._follow(self._step(self._root(sys.modules), "key", name), chain.links)
            elif is_users and name not in sys.modules and _catches_import_errors(function.__code__):
                self._claim(self._root(sys.modules), "lacks", name)
        elif chain.links and chain.links[0][0] == "attribute" and (is_users or "__dict__" not in names):
            is_of_class = chain.links[0][1] == "__class__" and len(chain.links) > 1
            self._add_loose_load(chain.links[1:] if is_of_class else chain.links)

    def _switch(self, module: Any, links: _Links) -> None:
        """One of PyTorch's global switches, which a getter fetches from C++."""
        names = [str(it) for _, it in links]
        for index, name in enumerate(names):
            if not issubclass(type(module), types.ModuleType):
                return
            full_name = f"{vars(module).get('__name__')}.{name}"
            if _SWITCH.fullmatch(full_name):
                try:
                    self._read_switch(self._root(module), names[index:])
                except AttributeError:
                    pass
                except RuntimeError:  # The code may catch this, so the refusal is what it has read.
                    self._claim(self._step(self._root(refused_precisions), "call"), "exact")
            module = vars(module).get(name, sys.modules.get(full_name))

    def _read_switch(self, owner: Path, names: list[str]) -> None:
        path = self._step(owner, "attribute", names[0])
        if callable(path.value) and _GETTER.fullmatch(names[0]):
            path = self._step(path, "call")
        if type(path.value) in (bool, str):
            self._claim(path, "exact")
        elif names[1:] and is_group_of_switches(path.value):
            self._read_switch(path, names[1:])

    def _add_loose_load(self, links: _Links, *, is_guess: bool = True) -> None:
        """It is no guess where the code tests for the attribute, since then its absence counts."""
        if not self._once("load", links, is_guess):
            return
        name = str(links[0][1])
        self._loose_loads.append((links, is_guess))
        for path in self._loose_objects:
            self._guess(path, links, is_guess)
        # Most unknown objects are tensors.
        if not name.startswith("__") and callable(lookup(torch.Tensor, name)):
            self._follow(self._step(self._root(torch.Tensor), "lookup", name), ())
            self.builtins.add(name)

    # Stores.

    def _start_store(self, chain: Chain, function: Any, cells: dict[str, Path], if_container: bool) -> None:
        if chain.start == "global":
            self._store(self._root(function.__globals__), (("item", chain.name), *chain.links), if_container)
        elif chain.start == "cell" and chain.name in cells:
            self._store(cells[chain.name], chain.links, if_container)
        elif chain.start == "self" and chain.links and function.__name__ not in _OF_CLASSES[:3]:
            owner = function.__code__.co_qualname.rpartition(".")[0]
            self._stores_on_self.append((owner, chain.links, if_container))

    def _store(self, path: Path, links: _Links, if_container: bool) -> None:
        owner, value, key = path.parent and path.parent.value, path.value, path.key
        for index, (kind, key) in enumerate(links):
            owner = vars(value) if isinstance(value, types.ModuleType) else value
            if kind == "item" and not isinstance(owner, dict):  # a list is guarded whole, or not at all
                self._store(path, links[:index], if_container=False)
                return
            if isinstance(owner, dict) and (kind == "item" or owner is not value):
                value = dict.get(owner, key, ABSENT)
            else:
                value = _stored_attribute(owner, str(key))
        is_container = issubclass(type(value), _CONTAINERS)
        if is_container:
            self._own_containers.add(id(value))
        if owner is not None and (is_container or not if_container):
            self._own_state.add((id(owner), key))


def _stored_attribute(owner: object, name: str) -> object:
    """With no getter run."""
    if name == "__class__":
        return type(owner)
    own, found = instance_dict(owner), lookup(owner if isinstance(owner, type) else type(owner), name)
    if isinstance(own, dict):
        tables = (own.get(it, {}) for it in _MODULE_TABLES if issubclass(type(owner), torch.nn.Module))
        return next((it[name] for it in (own, *tables) if name in it), found)
    return getattr(owner, name, ABSENT) if isinstance(found, types.MemberDescriptorType) else found


def _is_variable_name(text: str) -> bool:
    return text.isidentifier() and text.isupper()


def _catches_import_errors(code: types.CodeType) -> bool:
    return "ImportError" in code.co_names or "ModuleNotFoundError" in code.co_names


def _is_open_callable(value: object) -> bool:
    if isinstance(value, types.FunctionType):
        return _is_open(value.__globals__.get("__name__")) or bool(value.__closure__)
    return callable(value) and owners.is_users((value if isinstance(value, type) else type(value)).__module__)


def _codes_in(code: types.CodeType) -> set[types.CodeType]:
    return {code}.union(*(_codes_in(it) for it in code.co_consts if isinstance(it, types.CodeType)))


_TORCH_API = (
    *("torch.nn", "torch.functional", "torch._tensor", "torch._jit_internal", "torch._VF", "torch._C"),
    *("torch.linalg", "torch.fft", "torch.special", "torch.signal", "torch.masked", "torch._lowrank"),
    *("torch.backends.opt_einsum", "torch.backends.mha", "torch.ao.nn"),
)


def _is_torch_api(module: object) -> bool:
    return module == "torch" or any(module == it or str(module).startswith(f"{it}.") for it in _TORCH_API)


def _is_open(module: object) -> bool:
    return _is_torch_api(module) or owners.is_users(module)
