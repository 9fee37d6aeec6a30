"""Strict guards as Dynamo guards, and their places in PyTorch's guard tree."""

import copy
import dataclasses
import functools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from torch._dynamo import guards as dynamo_guards
from torch._dynamo.source import AttrSource, GlobalStateSource
from torch._guards import Guard

from tripguard._dynamo.assumptions import assumed
from tripguard._dynamo.hooks import survey
from tripguard._dynamo.hooks.patches import report_failure
from tripguard._dynamo.lowering.draft import MARK
from tripguard._dynamo.strict.waivers import Label
from tripguard._engine.kinds import GuardKind

_PLAIN = dynamo_guards.GuardManagerType.GUARD_MANAGER


class GuardCursor:
    """Points at one value in PyTorch's guard tree while a strict guard is being built.

    `value` is that value on the traced call, and `text` its source for logs. `at`, `attribute`, `step` and
    `held` give a cursor on another value, and each `require` method adds a guard.
    """

    def __init__(self, builder: Any, guard: Any, manager: Any, text: str, value: Any) -> None:
        self.builder = builder
        self.guard = guard
        self.manager = manager
        self.text = text
        self.value = value

    def at(self, source: Any) -> "GuardCursor":
        if cursor := self._in_module_dict(source):
            return cursor
        manager = self.builder.get_guard_manager_from_source(source)
        return GuardCursor(self.builder, self.guard, manager, source.name, self.builder.get(source))

    def _in_module_dict(self, source: Any) -> "GuardCursor | None":
        """A quick `at` for an nn.Module's own attribute: stock's path, without its search of the classes.

        Most strict guards sit there, on the dicts of hooks.
        """
        builder = self.builder
        managers = builder._cached_guard_managers
        if type(source) is not AttrSource or source.name in managers or source.base.name not in managers:
            return None
        module, name = builder.get(source.base), source.member
        if not dynamo_guards.should_optimize_getattr_on_nn_module(module) or name not in vars(module):
            return None
        owner = GuardCursor(builder, self.guard, managers[source.base.name], source.base.name, module)
        value = vars(module)[name]
        if id(value) in builder.key_order_guarded_dict_ids:
            return None
        attributes = owner.instance_dict(vars(module))
        if isinstance(attributes.manager, dynamo_guards.DictGuardManager):
            return None
        cursor = attributes.step("dict_getitem", source.name, value, name)
        managers[source.name] = cursor.manager
        return cursor

    def instance_dict(self, value: Any) -> "GuardCursor":
        known = vars(self.builder).setdefault("_tripguard_instance_dicts", {})
        text = f"{self.text}.__dict__"
        if self.manager not in known:
            known[self.manager] = self.step("get_generic_dict", text, value).manager
        return GuardCursor(self.builder, self.guard, known[self.manager], text, value)

    def unordered(self, source: Any) -> "GuardCursor | None":
        """Like `at`, for a dict whose order is guarded: stock's manager for those takes few guards.

        This makes an ordinary manager beside it. There is no room for one inside another such dict.
        """
        cursor = self.at(source)
        if not isinstance(cursor.manager, dynamo_guards.DictGuardManager):
            return cursor
        while getattr(source, "base", None) is not None and source.base.name == source.name:
            source = source.base
        twin = copy.copy(source)
        vars(twin)["name"] = f"({source.name})"  # Stock merges children of the same name.
        ordered = self.builder.key_order_guarded_dict_ids
        self.builder.key_order_guarded_dict_ids = ordered - {id(cursor.value)}
        try:
            cursor.manager = self.builder.get_guard_manager_from_source(twin)
        finally:
            self.builder.key_order_guarded_dict_ids = ordered
        return None if isinstance(cursor.manager, dynamo_guards.DictGuardManager) else cursor

    def step(self, accessor: str, text: str, value: Any, *key: Any) -> "GuardCursor":
        """Follow one of the manager's accessors to `value`."""
        manager = getattr(self.manager, f"{accessor}_manager")(*key, text, value, _PLAIN)
        return GuardCursor(self.builder, self.guard, manager, text, value)

    def attribute(self, name: str) -> "GuardCursor":
        return self.step("getattr", f"{self.text}.{name}", getattr(self.value, name), name)

    def item(self, key: Any, text: str = "") -> "GuardCursor":
        """The cursor of an item of a dict or a tuple. `text` replaces its usual name in logs."""
        kind: Any = dict if isinstance(self.value, dict) else tuple
        value = kind.__getitem__(self.value, key)
        return self.step(f"{kind.__name__}_getitem", text or f"{self.text}[{key!r}]", value, key)

    def held(self, value: Any, text: str) -> "GuardCursor":
        """The cursor of an object that no source leads to. Only a dict or a module is kept alive."""
        if "_tripguard_held" not in vars(self.builder):
            table: dict[int, object] = {}
            root = self.builder.guard_manager.root
            self.builder._tripguard_held = table, root.globals_dict_manager(table, "strict", table, _PLAIN)
        table, manager = self.builder._tripguard_held
        weak = bool(type(value).__weakrefoffset__) and not isinstance(value, dict | types.ModuleType)
        table.setdefault(id(value), weakref.ref(value) if weak else value)
        cursor = GuardCursor(self.builder, self.guard, manager, "strict", table)
        if not weak:
            return cursor.step("dict_getitem", text, value, id(value))
        return cursor.item(id(value), f"weakref.ref({text})").step("weakref_call", text, value)

    def explain(self, condition: str) -> tuple[Any, ...]:
        """The last arguments of every leaf guard: its text, and where in the user's code it arose."""
        origin = dynamo_guards.get_verbose_code_part("", self.guard).strip()
        label = self.guard.create_fn.strict_label
        text = [f"{condition:<60}  # {MARK} {label}  {origin}".rstrip()]
        return survey.explanation(text, self.guard.user_stack)

    def add(self, leaf: str, condition: str, *arguments: Any) -> None:
        """Add one of PyTorch's own guards, such as `none_match`. `condition` is its text in logs."""
        getattr(self.manager, f"add_{leaf}_guard")(*arguments, *self.explain(condition))

    def require(self, test: GuardKind | Callable[[Any], bool], condition: str) -> None:
        """Add one of the engine's guards, or else a function of the value, which runs on every call."""
        self.add("lambda", condition, test.native() if isinstance(test, GuardKind) else test)

    def require_length(self) -> None:
        length = len(self.value)
        leaf = "dict_length_check" if isinstance(self.value, dict) else "length_check"
        self.add(leaf, f"len({self.text}) == {length}", length)

    def require_last(self, test: Callable[[dict[str, Any]], bool], condition: str) -> None:
        """Test the frame's locals, once every other guard has passed."""
        self.builder.guard_manager.root.add_epilogue_lambda_guard(test, *self.explain(condition))

    def reader(self, sources: Iterable[Any]) -> Callable[[dict[str, Any]], list[Any]]:
        """A function from a frame's locals to the values at some sources."""
        scope = {**dynamo_guards._get_closure_vars(), "G": self.builder.scope["G"]}
        return eval(f"lambda L: [{', '.join(it.name for it in sources)}]", scope)  # type: ignore[no-any-return]

    def require_of_any(self, test: Callable[[Any], bool], condition: str) -> None:
        """Like `require` at the guard's own source, where the value may be a dict whose order is guarded."""
        if place := self.unordered(source := self.guard.originating_source):
            place.require(test, condition)
        else:
            read = self.reader([source])
            self.require_last(lambda variables: test(*read(variables)), condition)

    def require_alias(self, other: "GuardCursor") -> None:
        explanation = self.explain(f"{self.text} is {other.text}")
        dynamo_guards.install_object_aliasing_guard(self.manager, other.manager, *explanation)

    def require_alias_of(self, source: Any) -> None:
        self.require_alias(self.at(source))

    def require_same(self) -> None:
        """Require that the value stays this very object. If it dies, so does the entry."""
        address = self.builder.id_ref(self.value, self._name_in_logs())
        self.add("id_match", f"___check_obj_id({self.text}, {address})", address)

    def require_type(self) -> None:
        address = self.builder.id_ref(type(self.value), f"type({self._name_in_logs()})")
        self.add("type_match", f"___check_type_id({self.text}, {address})", address)

    def require_key(self, key: object, *, present: bool) -> None:
        condition = f"{'' if present else 'not '}___dict_contains({key!r}, {self.text})"
        self.add("dict_contains", condition, present, key)

    def require_absent(self, key: object) -> None:
        self.require_key(key, present=False)

    def require_item(self, table: dict[str, Any], key: str, text: str) -> None:
        """Require that an item of one of Tripguard's tables keeps its value. `text` is its name in logs."""
        item = self.held(table, table["__name__"]).item(key, text)
        item.add("equals_match", f"{text} == {item.value!r}", item.value)

    def require_code(self) -> None:
        """Require that the value stays a function with this code."""
        self.require_type()
        self.step("code", f"{self.text}.__code__", self.value.__code__).require_same()

    def _name_in_logs(self) -> str:
        return f"{self.text} ({MARK} {self.guard.create_fn.strict_label})"


def strict_guard(label: Label, source: Any, stack: Any, build: Callable[..., object], *arguments: Any) -> Any:
    """A Dynamo guard that calls `build(cursor, *arguments)` at `source`, or at the root if that is None."""
    create: Any = functools.partial(_creator(label.kind), build=build, arguments=arguments)
    create.strict_label = label
    return Guard(GlobalStateSource() if source is None else source, create, user_stack=stack)


@dataclasses.dataclass(frozen=True)
class Check:
    """The guard that `assume` has asked for."""

    label: Label = dataclasses.field(compare=False)  # a metaclass may redefine `==` and `hash`
    build: Callable[..., object]
    arguments: tuple[Any, ...]
    of: Any


def assume(
    label: Label, source: Any, build: Callable[..., object], *arguments: Any, of: Any = object
) -> None:
    """Ask for a `strict_guard` while Dynamo traces. It is left out unless `source` leads to an `of`."""
    assumed().checks.add((source, Check(label, build, arguments, of)))


def _create(builder: Any, guard: Any, build: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    root = GuardCursor(builder, guard, builder.guard_manager.root, "", None)
    try:
        build(root.at(guard.originating_source) if guard.name else root, *arguments)
    except Exception as error:
        report_failure(guard.create_fn.strict_rule, error)


@functools.cache
def _creator(kind: str) -> Callable[..., None]:
    """A copy of `_create` named `kind`. Dynamo and `guard_filter_fn` know a guard's kind by that name."""
    return types.FunctionType(_create.__code__, globals(), kind)
