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
from tripguard._engine.kinds import Described, RelationKind
from tripguard._engine.objects import SameFields
from tripguard._library import arrays, parser, pins, routes, shapes, values
from tripguard._library.changes import Difference, Note
from tripguard._library.checks import Scope, checked_scope
from tripguard._library.parts import Part
from tripguard._library.requirements import Requirements
from tripguard._library.shapes import ShapeEnv, Symbolic
from tripguard._library.sources import Source, as_source, route_to
from tripguard._phrases.values import describe
from tripguard._torch import pytorch

P = ParamSpec("P")
Where = Source | str

_EMPTY = guards.Empty(False)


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

    def _find(self, where: Where) -> Part:
        source = self._source(where)
        return self._needs.find(source, self._fetch(source))

    @_adds
    def type(self, source: Where) -> None:
        """The value has the very same class."""
        values.require_type(self._needs, self._find(source))

    @_adds
    def identity(self, source: Where) -> None:
        """The value is the very same object."""
        found = self._source(source)
        first, second = self._fetch(found), self._fetch(found)
        if first is not second and type(first) is not types.MethodType:
            raise ValueError(f"{found} is a new object on each access: guard its value()")
        values.require_identity(self._needs, self._find(found))

    @_adds
    def value(self, source: Where) -> None:
        """The value is exactly the same, at every depth: 1 is not 1.0, nor 0.0 -0.0, and NaN is NaN."""
        values.Exact(self._needs).value(self._find(source))

    @_adds
    def length(self, source: Where) -> None:
        """`len()` is the same."""
        part = self._find(source)
        _expect(part, isinstance(part.value, collections.abc.Sized), "has no length")
        length = len(part.value)
        if type(part.value) in values.PLAIN_DICTS:
            values.require_type(self._needs, part)
            part.require(guards.DictLength(length))
        elif type(part.value) in (list, tuple):
            part.require(guards.Length(length))
        else:
            part.step(steps.Apply(len), length, f"len({part.path})").require_constant()

    @_adds
    def keys(self, source: Where) -> None:
        """A mapping has the same keys, in the same order."""
        part = self._find(source)
        _expect(part, hasattr(part.value, "keys"), "has no keys")
        values.Exact(self._needs).keys(part)

    @_adds
    def contains(self, source: Where, key: object) -> None:
        """`key in value` is as it was: true or false. The key may be a Source."""
        part = self._find(source)
        _expect(part, isinstance(part.value, collections.abc.Container), "is no container")
        present = (self._fetch(key) if isinstance(key, Source) else key) in part.value
        claim = f"{key if isinstance(key, Source) else repr(describe(key))} in {part.path}"
        if _core.is_constant(key) and type(part.value) in (*values.PLAIN_DICTS, set, frozenset):
            values.require_type(self._needs, part)
            guard = (guards.DictHas if isinstance(part.value, dict) else guards.SetHas)(present, key)
            part.named(claim).require(guard, present, lambda *_: [Difference(claim, present, not present)])
        else:
            step = routes.Operation(operator.contains, route_to(key))
            self._needs.follow(part, [step], claim, present).require_constant()

    @_adds
    def has_attr(self, source: Where, name: str) -> None:
        """`hasattr(value, name)` is as it was: true or false."""
        attribute, part = self._source(source).attr(name), self._find(source)
        if hasattr(part.value, name):
            self._needs.find(attribute)
        else:
            part.require(guards.LacksAttribute(name))

    @_adds
    def empty(self, source: Where) -> None:
        """The value is an empty builtin container. Anything else fails, and is never asked for its truth."""
        part = self._find(source)
        if not _EMPTY.native()(part.value):
            raise ValueError(f"{part.path} is not an empty container")
        part.require(_EMPTY)

    @_adds
    def tensor(self, source: Where, *, dynamic: Iterable[int] = ()) -> None:
        """A tensor or NumPy array has the same class, dtype, device, requires_grad, sizes and strides.

        The `dynamic` dimensions may have any size. The strides then keep their relation to the sizes.
        """
        found, part = self._source(source), self._find(source)
        example, is_array = part.value, pytorch.is_array(part.value)
        _expect(part, is_array or pytorch.is_tensor(example), "is no tensor or array")
        free = {_dimension(it, example.ndim, part.path) for it in dynamic}
        values.require_type(self._needs, part)
        size: Callable[[int], Source]
        stride: Callable[[int], Source]
        if is_array:
            size, stride = found.attr("shape").__getitem__, found.attr("strides").__getitem__
            follows = arrays.dependent_strides(example.shape, example.strides, free)
            fixed = [found.attr("shape"), found.attr("strides")]
            if free:
                fixed = [found.attr("ndim"), *(size(i) for i in range(example.ndim) if i not in free)]
                fixed += [stride(i) for i in range(example.ndim) if i not in follows]
            for it in (found.attr("dtype"), *fixed):
                self.value(it)
        else:
            size, stride, fields = found.size, found.stride, dict(pytorch.required().metadata(example))
            sizes, strides = fields["shape"], fields["stride()"]
            follows = arrays.dependent_strides(sizes, strides, free) if free and strides else {}
            part.require(pytorch.required().metadata_guard(example, free, follows))
        for outer, inner in follows.items():
            parts = {"outer": stride(outer), "inner": stride(inner), "size": size(inner)}
            bound = {name: self._needs.find(it) for name, it in parts.items()}
            shapes.relate(self._needs, parser.syntax_tree("outer == inner * max(size, 1)"), bound)

    @_adds
    def data_ptr(self, source: Where) -> None:
        """A tensor or NumPy array starts at the same address, whichever object it is."""
        part = self._find(source)
        if pytorch.is_array(part.value):
            part.fetch(steps.Apply(arrays.array_pointer), f"{part.path}.ctypes.data").require_constant()
        elif pytorch.is_tensor(part.value) and (guard := pytorch.required().pointer_guard(part.value)):
            part.require(guard)
        else:
            raise TypeError(f"{part.path} is no tensor or array with memory of its own")

    @_adds
    def hooks(self, source: Where, *, recurse: bool = False) -> None:
        """A module has the same forward and backward hooks, and so has PyTorch for all modules."""
        root = self._find(source)
        _expect(root, pytorch.is_module(root.value), "is no module")
        for hooks in self._needs.root.global_hooks():
            self._hook_dict(hooks)
        pending: list[tuple[Part, tuple[int, ...]]] = [(root, ())]
        for module, ancestors in pending:
            if module.value is None:
                module.require_constant()
                continue
            for name in pytorch.required().MODULE_HOOKS:
                self._hook_dict(module.attribute(name))
            if recurse and id(module.value) not in ancestors:
                values.Exact(self._needs).keys(registry := module.attribute("_modules"))
                children = (registry.step(steps.Item(name), it) for name, it in registry.value.items())
                pending += [(child, (*ancestors, id(module.value))) for child in children]

    @_adds
    def pin(self, source: Where | pins.Pin, *, ignore: Iterable[str] = ()) -> None:
        """All that `tripguard.pin` guards of the value is as it was. Or, given a `Pin`, that pin holds."""
        if not isinstance(source, pins.Pin):
            pins.require_unchanged(self._needs, self._find(source), ignore)
        elif ignore:
            raise TypeError("ignore is for a source: give it to tripguard.pin() when you make the pin")
        else:
            pins.require_pin(self._needs, source)

    def _hook_dict(self, hooks: Part) -> None:
        if _EMPTY.native()(hooks.value):
            hooks.require(_EMPTY)
            return
        values.Exact(self._needs).keys(hooks)
        for key, hook in hooks.value.items():
            values.require_identity(self._needs, hooks.step(steps.Item(key), hook))

    def _relate(self, name: str, parts: list[Part], relation: RelationKind) -> None:
        claim = f"{name}({', '.join(it.path for it in parts)})"
        self._needs.builder.relate(Note(claim, True, _false), [it.place for it in parts], relation)

    def _several(self, sources: tuple[Where, ...]) -> list[Part]:
        if len(sources) < 2:
            raise TypeError("aliasing is between two sources or more")
        return [self._find(it) for it in sources]

    @_adds
    def same(self, *sources: Where) -> None:
        """The values are all one object, whichever that is."""
        parts = self._several(sources)
        if any(it.value is not parts[0].value for it in parts):
            raise ValueError(f"{', '.join(map(str, sources))} are not one object in the example")
        self._relate("same", parts, relations.Same())

    @_adds
    def distinct(self, *sources: Where, storage: bool = False) -> None:
        """No two of the values are one object or, with `storage`, tensors over one storage."""
        parts, labels = self._several(sources), list(range(len(sources)))
        if len({_storage(it) if storage else id(it.value) for it in parts}) != len(sources):
            raise ValueError(f"{', '.join(map(str, sources))} are not distinct in the example")
        self._relate("distinct", parts, relations.Apart(labels, False))
        if storage:
            storages = [it.step(steps.Storage(), path=it.path) for it in parts]
            self._relate("distinct storage", storages, relations.Apart(labels, True))

    @_adds
    def thread_state(self) -> None:
        """PyTorch's grad, inference and autocast modes, defaults and mode stacks are as they are now."""
        root, adapter = self._needs.root, pytorch.adapter()
        if adapter is None:
            root.call(_has_torch, "PyTorch is imported").require_constant()
            return
        (settings, readers, classes), state = adapter.thread_state_guards(), adapter.thread_state()
        root.require(settings, state, _of_thread_state)
        for result in (root.call(it, "thread_state") for it in readers):
            result.require(guards.Exact(result.value), state, _of_thread_state)
        for kind in classes:
            self._needs.rely_on("a mode's class", kind)

    @_adds
    def predicate(self, function: Callable[..., object], *sources: Where) -> None:
        """`function(*values)` is true. It runs on each check, and fails the guard if it raises."""
        if not callable(function):
            raise TypeError(f"a predicate must be callable, not {type(function).__qualname__}")
        name = getattr(function, "__name__", type(function).__qualname__)
        if not function(*(self._fetch(self._source(it)) for it in sources)):
            raise ValueError(f"the predicate {name} is false for the example")
        relation = relations.Predicate(self._needs.callable(function))
        self._relate(name, [self._find(it) for it in sources], relation)

    @_adds
    def shapes(self, env: ShapeEnv, bindings: Mapping[Symbolic, Where] | None = None) -> None:
        """The guards of a shape environment hold: those it has now, and those that it gains later.

        `bindings` replaces the environment's own sources, for a function with other inputs.
        """
        if not isinstance(env, ShapeEnv):
            raise TypeError(f"expected a ShapeEnv, not {type(env).__qualname__}")
        shapes.Use(env, bindings, self._locals).start(env, self._needs, self._fetch)


def _expect(part: Part, is_right: bool, otherwise: str) -> None:
    if not is_right:
        raise TypeError(f"{part.path} {otherwise}: it is {type(part.value).__qualname__}")


def _storage(part: Part) -> int:
    if not pytorch.is_tensor(part.value) or not (address := steps.Storage().native()(part.value)):
        raise TypeError(f"{part.path} is no tensor with a storage")
    return int(address)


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
