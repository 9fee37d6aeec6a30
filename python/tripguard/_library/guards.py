"""A set of guards, written against an example."""

import collections.abc
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Concatenate, ParamSpec, Self, final

from tripguard import _core
from tripguard._engine import guards, relations, steps
from tripguard._engine.kinds import Described, RelationKind, StepKind
from tripguard._engine.objects import SameFields
from tripguard._library import arrays, parser, pins, routes, shapes, values
from tripguard._library.changes import Difference, Note, Spot
from tripguard._library.hops import Scope, checked_scope
from tripguard._library.requirements import Requirements
from tripguard._library.shapes import ShapeEnv, Symbolic
from tripguard._library.sources import Source, as_source
from tripguard._phrases.spelling import spell
from tripguard._phrases.values import describe
from tripguard._torch import pytorch

P = ParamSpec("P")
Where = Source | str

_EMPTY = guards.Empty(False).native()


def _adds(method: Callable[Concatenate["Guards", P], None]) -> Callable[Concatenate["Guards", P], "Guards"]:
    @functools.wraps(method)
    def add(self: "Guards", /, *arguments: P.args, **keywords: P.kwargs) -> "Guards":
        pytorch.adapter()  # loading it registers dtypes and devices as constants
        try:
            method(self, *arguments, **keywords)
        finally:
            self._needs.announce()
        return self

    return add


def _false(path: str, _old: object, *_values: object) -> list[Difference]:
    return [Difference(path, True, False)]


@final
class Guards:
    """Each method requires that something stays as it is in the example, and returns the guards.

    A source may be given by its name, in which `x` can stand for `L['x']`.
    """

    def __init__(self, locals: Scope, globals: Scope | None = None) -> None:
        """`locals` is the example. Each check takes its own locals, and reads this very dict of globals."""
        self._locals = dict(checked_scope(locals, "locals"))
        self._globals = checked_scope({} if globals is None else globals, "globals")
        self._start({})

    def _start(self, slots: Mapping[str, int]) -> Self:
        self._needs = Requirements(self._globals, slots)
        return self

    def holds(self, locals: Scope) -> bool:
        """Whether each guard holds in this scope."""
        entry = self._needs.own_entry or self._needs.renew_own_entry()
        return entry is not None and entry.check(checked_scope(locals, "locals"))

    def changes(self, locals: Scope) -> list[Difference]:
        """How this scope differs from the example, as far as the guards go. Empty if they hold."""
        return self._needs.changes(checked_scope(locals, "locals"))

    def _source(self, where: Where) -> Source:
        return as_source(where, self._locals)

    def _fetch(self, source: Source) -> Any:
        return source.fetch(self._locals, self._globals)

    def _find(self, where: Where) -> tuple[Spot, str, Any]:
        source = self._source(where)
        example = self._fetch(source)
        return self._needs.place(source, example), source.name, example

    def _derive(self, place: Spot, route: routes.Route, path: str, expected: object) -> None:
        self._needs.follow(place, route, path, expected).require(Note(path, expected), guards.Exact(expected))

    @_adds
    def type(self, source: Where) -> None:
        """The value has the very same class."""
        values.require_type(self._needs, *self._find(source))

    @_adds
    def identity(self, source: Where) -> None:
        """The value is the very same object."""
        found = self._source(source)
        first, second = self._fetch(found), self._fetch(found)
        if first is not second and type(first) is not types.MethodType:
            raise ValueError(f"{found} is a new object on each access: guard its value()")
        values.require_identity(self._needs, *self._find(found))

    @_adds
    def value(self, source: Where) -> None:
        """The value is exactly the same, at every depth: 1 is not 1.0, nor 0.0 -0.0, and NaN is NaN."""
        values.Exact(self._needs).value(*self._find(source))

    @_adds
    def length(self, source: Where) -> None:
        """`len()` is the same."""
        place, path, example = self._find(source)
        if not isinstance(example, collections.abc.Sized):
            raise TypeError(f"{path} has no length: it is {type(example).__qualname__}")
        if type(example) in values.PLAIN_DICTS:
            values.require_type(self._needs, place, path, example)
            place.require(Note(path), guards.DictLength(len(example)))
        elif type(example) in (list, tuple):
            place.require(Note(path), guards.Length(len(example)))
        else:
            self._derive(place, [steps.Apply(len)], f"len({path})", len(example))

    @_adds
    def keys(self, source: Where) -> None:
        """A mapping has the same keys, in the same order."""
        place, path, example = self._find(source)
        if not hasattr(example, "keys"):
            raise TypeError(f"{path} has no keys: it is {type(example).__qualname__}")
        values.Exact(self._needs).keys(place, path, example)

    @_adds
    def contains(self, source: Where, key: object) -> None:
        """`key in value` is as it was: true or false. The key may be a Source."""
        place, path, example = self._find(source)
        if not isinstance(example, collections.abc.Container):
            raise TypeError(f"{path} is no container: it is {type(example).__qualname__}")
        by_source = isinstance(key, Source)
        present = (self._fetch(key) if isinstance(key, Source) else key) in example
        claim = f"{key if by_source else repr(describe(key))} in {path}"
        if _core.is_constant(key) and type(example) in (*values.PLAIN_DICTS, set, frozenset):
            values.require_type(self._needs, place, path, example)
            guard = (guards.DictHas if isinstance(example, dict) else guards.SetHas)(present, key)
            place.require(Note(claim, present, lambda *_: [Difference(claim, present, not present)]), guard)
        else:
            self._derive(place, routes.combine(operator.contains, key, self._needs), claim, present)

    @_adds
    def has_attr(self, source: Where, name: str) -> None:
        """`hasattr(value, name)` is as it was: true or false."""
        attribute = self._source(source).attr(name)
        place, path, example = self._find(source)
        if hasattr(example, name):
            self._needs.place(attribute)
        else:
            place.require(Note(path), guards.LacksAttribute(name))

    @_adds
    def empty(self, source: Where) -> None:
        """The value is an empty builtin container. Anything else fails, and is never asked for its truth."""
        place, path, example = self._find(source)
        if not _EMPTY(example):
            raise ValueError(f"{path} is not an empty container")
        place.guards.setdefault(_EMPTY, Note(path))

    @_adds
    def tensor(self, source: Where, *, dynamic: Iterable[int] = ()) -> None:
        """A tensor or NumPy array has the same class, dtype, device, requires_grad, sizes and strides.

        The `dynamic` dimensions may have any size. The strides then keep their relation to the sizes.
        """
        found = self._source(source)
        place, path, example = self._find(found)
        is_array = pytorch.is_array(example)
        if not is_array and not pytorch.is_tensor(example):
            raise TypeError(f"{path} is no tensor or array: it is {type(example).__qualname__}")
        free = {_dimension(it, example.ndim, path) for it in dynamic}
        values.require_type(self._needs, place, path, example)
        if is_array:
            sizes, strides = example.shape, example.strides
        else:
            fields = dict(pytorch.required().metadata(example))
            sizes, strides = fields["shape"], fields["stride()"]
        follows = arrays.dependent_strides(sizes, strides, free) if free and strides else {}
        size: Callable[[int], Source] = found.attr("shape").__getitem__ if is_array else found.size
        stride: Callable[[int], Source] = found.attr("strides").__getitem__ if is_array else found.stride
        if is_array:
            fixed = [found.attr("shape"), found.attr("strides")]
            if free:
                fixed = [found.attr("ndim"), *(size(i) for i in range(len(sizes)) if i not in free)]
                fixed += [stride(i) for i in range(len(sizes)) if i not in follows]
            for part in (found.attr("dtype"), *fixed):
                self.value(part)
        else:
            place.require(Note(path), pytorch.required().metadata_guard(example, free, follows))
        for outer, inner in follows.items():
            parts = {"outer": stride(outer), "inner": stride(inner), "size": size(inner)}
            bound = {name: (it.name, self._needs.place(it)) for name, it in parts.items()}
            shapes.relate(self._needs, parser.syntax_tree("outer == inner * max(size, 1)"), bound)

    @_adds
    def data_ptr(self, source: Where) -> None:
        """A tensor or NumPy array starts at the same address, whichever object it is."""
        place, path, example = self._find(source)
        if pytorch.is_array(example):
            route: routes.Route = [steps.Apply(arrays.array_pointer)]
            self._derive(place, route, f"{path}.ctypes.data", arrays.array_pointer(example))
        elif pytorch.is_tensor(example) and (guard := pytorch.required().pointer_guard(example)):
            place.require(Note(path), guard)
        else:
            raise TypeError(f"{path} is no tensor or array with memory of its own")

    @_adds
    def hooks(self, source: Where, *, recurse: bool = False) -> None:
        """A module has the same forward and backward hooks, and so has PyTorch for all modules."""
        root = self._source(source)
        place, path, example = self._find(root)
        if not pytorch.is_module(example):
            raise TypeError(f"{path} is no module: it is {type(example).__qualname__}")
        adapter, needs = pytorch.required(), self._needs
        home = adapter.GLOBAL_HOOKS_HOME
        for name in adapter.GLOBAL_HOOKS:
            route: routes.Route = [steps.Constant(vars(home)), steps.DictItem(name)]
            self._hook_dict(needs.builder.root, route, f"{home.__name__}.{name}", getattr(home, name))
        pending: list[tuple[Spot, str, Any, tuple[int, ...]]] = [(place, path, example, ())]
        for place, path, module, ancestors in pending:
            for name in adapter.MODULE_HOOKS:
                self._hook_dict(place, [steps.Attribute(name)], f"{path}.{name}", getattr(module, name))
            if not recurse or id(module) in ancestors:
                continue
            at, children = f"{path}._modules", module._modules
            registry = needs.follow(place, [steps.Attribute("_modules")], at)
            values.Exact(needs).keys(registry, at, children)
            for name, child in children.items():
                below = needs.follow(registry, [steps.Item(name)], f"{at}[{name!r}]")
                if child is None:
                    below.require(Note(f"{at}[{name!r}]", None), guards.Exact(None))
                else:
                    pending.append((below, f"{at}[{name!r}]", child, (*ancestors, id(module))))

    @_adds
    def pin(self, source: Where | pins.Pin, *, ignore: Iterable[str] = ()) -> None:
        """All that `tripguard.pin` guards of the value is as it was. Or, given a `Pin`, that pin holds."""
        if not isinstance(source, pins.Pin):
            pins.require_unchanged(self._needs, *self._find(source), ignore)
        elif ignore:
            raise TypeError("ignore is for a source: give it to tripguard.pin() when you make the pin")
        else:
            pins.require_pin(self._needs, source)

    def _hook_dict(self, parent: Spot, route: routes.Route, path: str, hooks: Any) -> None:
        place = self._needs.follow(parent, route, path)
        if _EMPTY(hooks):
            place.guards.setdefault(_EMPTY, Note(path))
            return
        values.Exact(self._needs).keys(place, path, hooks)
        for key, hook in hooks.items():
            at = spell(path, steps.Item(key))
            item = self._needs.follow(place, [steps.Item(key)], at, hook)
            values.require_identity(self._needs, item, at, hook)

    def _relate(self, name: str, sources: Iterable[Where], relation: RelationKind, *route: StepKind) -> None:
        """The operands are reached from the sources by `route`."""
        found = [self._find(it) for it in sources]
        claim = f"{name}({', '.join(path for _, path, _ in found)})"
        operands = [self._needs.follow(place, list(route), path) for place, path, _ in found]
        self._needs.builder.relate(Note(claim, True, _false), operands, relation)

    def _addresses(self, sources: tuple[Where, ...]) -> set[int]:
        if len(sources) < 2:
            raise TypeError("aliasing is between two sources or more")
        return set(map(id, [self._fetch(self._source(it)) for it in sources]))

    @_adds
    def same(self, *sources: Where) -> None:
        """The values are all one object, whichever that is."""
        if len(self._addresses(sources)) != 1:
            raise ValueError(f"{', '.join(map(str, sources))} are not one object in the example")
        self._relate("same", sources, relations.Same())

    @_adds
    def distinct(self, *sources: Where, storage: bool = False) -> None:
        """No two of the values are one object or, with `storage`, tensors over one storage."""
        addresses, labels = self._addresses(sources), list(range(len(sources)))
        if storage:
            addresses = {self._storage(self._source(it)) for it in sources}
        if len(addresses) != len(sources):
            raise ValueError(f"{', '.join(map(str, sources))} are not distinct in the example")
        self._relate("distinct", sources, relations.Apart(labels, False))
        if storage:
            self._relate("distinct storage", sources, relations.Apart(labels, True), steps.Storage())

    def _storage(self, source: Source) -> int:
        tensor = self._fetch(source)
        if not pytorch.is_tensor(tensor) or not (address := steps.Storage().native()(tensor)):
            raise TypeError(f"{source} is no tensor with a storage")
        return int(address)

    @_adds
    def thread_state(self) -> None:
        """PyTorch's grad, inference and autocast modes, defaults and mode stacks are as they are now."""
        needs, adapter = self._needs, pytorch.adapter()
        if adapter is None:
            route: routes.Route = [steps.Constant(_has_torch), steps.Call()]
            self._derive(needs.builder.root, route, "PyTorch is imported", False)
            return
        settings, readers, classes = adapter.thread_state_guards()
        note = Note("", adapter.thread_state(), _of_thread_state)
        needs.builder.root.require(note, settings)
        for read, expected in readers.items():
            place = needs.follow(needs.builder.root, [steps.Constant(read), steps.Call()], "thread_state")
            place.require(note, guards.Exact(expected))
        for kind in classes:
            needs.rely_on("a mode's class", kind)

    @_adds
    def predicate(self, function: Callable[..., object], *sources: Where) -> None:
        """`function(*values)` is true. It runs on each check, and fails the guard if it raises."""
        if not callable(function):
            raise TypeError(f"a predicate must be callable, not {type(function).__qualname__}")
        name = getattr(function, "__name__", type(function).__qualname__)
        if not function(*(self._fetch(self._source(it)) for it in sources)):
            raise ValueError(f"the predicate {name} is false for the example")
        call = self._needs.callable(function)
        self._relate(name, sources, relations.Predicate(call))

    @_adds
    def shapes(self, env: ShapeEnv, bindings: Mapping[Symbolic, Where] | None = None) -> None:
        """The guards of a shape environment hold: those it has now, and those that it gains later.

        `bindings` replaces the environment's own sources, for a function with other inputs.
        """
        if not isinstance(env, ShapeEnv):
            raise TypeError(f"expected a ShapeEnv, not {type(env).__qualname__}")
        shapes.Use(env, bindings, self._locals).start(env, self._needs, self._fetch)


def _dimension(index: int, rank: int, path: str) -> int:
    if not -rank <= operator.index(index) < rank:
        raise ValueError(f"{path} has no dimension {index}")
    return operator.index(index) % rank


def _has_torch() -> bool:
    return sys.modules.get("torch") is not None


def _of_thread_state(_path: str, old: Any, _value: object) -> list[Difference]:
    changed = SameFields(lambda _: pytorch.required().thread_state(), old).mismatches(None)
    other = Difference("thread_state", Described("a backend's setting"), Described("another"))
    return [Difference(f"thread_state.{it.cause}", it.old, it.new) for it in changed] or [other]
