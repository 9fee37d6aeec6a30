"""Sources as users write them: `self.layers[3].weight`, and not `L['self']._modules['layers']...`."""

import re
import types
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

from tripguard import _core
from tripguard._engine import guards, steps
from tripguard._engine.kinds import Address, GuardKind, Kind, StepKind
from tripguard._phrases.values import class_name, summary

_MEMBER_TABLES = ("_modules", "_parameters", "_buffers")
_HOOK = re.compile(r"([^(]+)\._(forward|backward)(_pre)?_hooks\.values\(\)\[(\d+)\](?:\.__code__)?")


def fill(
    template: str, base: str, kind: Kind, text: Callable[[Any], str], name: Callable[[int], str] = hex
) -> str:
    """Fill in a template from the table of kinds. `text` formats values, and `name` addresses."""
    fields = {key: it for key, it in vars(kind).items() if key in template}
    fields |= {key: text(it) for key, it in fields.items() if kind.types[key] is object}
    fields |= {key: name(it) for key, it in fields.items() if kind.types[key] is Address}
    return template.format(base, **fields).removeprefix("" if base else ".")


def spell(base: str, step: StepKind, text: Callable[[Any], str] = repr) -> str:
    """The source one step below `base`. An empty base stands for the root object."""
    return fill(step.spelling, base, step, text)


def naming_a_hook(source: str) -> str:
    """Hooks are guarded by their place in a private dict, whose keys mean nothing to users."""
    if not (found := _HOOK.fullmatch(source)):
        return source
    return f"{found[2]} {'pre-hook' if found[3] else 'hook'} {int(found[4]) + 1} of {found[1]}"


def join(base: str, name: str) -> str:
    return f"{base}.{name}" if base else name


class SourceText(NamedTuple):
    """A source in one of Dynamo's trees, with hops through `_modules`, `__dict__` and globals hidden."""

    parts: tuple[str, ...] = ()
    module: int = 0
    """How many of the parts lead to the innermost submodule."""
    role: Literal["", "members", "namespace", "held", "class", "environment", "secret"] = ""
    """How to spell the next step: a key of `members` or of a `namespace` is written as an attribute."""
    held: Any = None

    def __str__(self) -> str:
        return "".join(self.parts)

    def _plus(self, part: str) -> "SourceText":
        return SourceText((*self.parts, part if self.parts else part.removeprefix(".")), self.module)

    def then(self, step: StepKind) -> "SourceText":
        match step:
            case steps.Attribute(name):
                return self._attribute(name)
            case steps.Item(key):
                return self._item(key)
            case steps.Apply(steps.Spelled(spelling=part)):
                return self._plus(part)
            case steps.Referent() if self.role == "class":
                return self._replace(role="")
        further = self._plus(spell(" ", step, summary)[1:])
        return further._replace(role="members") if isinstance(step, steps.InstanceDict) else further

    def _attribute(self, name: str) -> "SourceText":
        if not self.parts and name.startswith("__import_"):
            module = name.removeprefix("__import_").replace("_dot_", ".")
            return SourceText() if module == "__main__" else SourceText((module,))
        if not self.parts and name.startswith(("__builtins_dict__", "___unnamed_scope")):
            return SourceText(role="namespace")
        if name == "_data" and self.parts[-1:] in ((".environ",), ("environ",)):
            return self._replace(role="environment")
        return self._plus(f".{name}")._replace(role="members" if name in _MEMBER_TABLES else "")

    def _item(self, key: object) -> "SourceText":
        if self.role == "held" and key in self.held:
            return _held(self.held[key])
        if self.role == "environment":
            name = key.decode(errors="backslashreplace") if isinstance(key, bytes) else key
            return self._plus(f"[{summary(name)}]")._replace(role="secret")
        if type(key) is str and self.parts == ("torch.backends",):
            return self._plus(f".{key}")
        is_submodule = self.parts[-1:] == ("._modules",)
        if type(key) is str and self.role in ("members", "namespace"):
            owner = SourceText(self.parts[:-1], self.module) if self.role == "members" else self
            if (is_name := key.isidentifier() and len(key) < 200) or is_submodule:
                index = key if key.isascii() and key.isdigit() else summary(key)
                member = owner._attribute(key) if is_name else owner._plus(f"[{index}]")
                return member._replace(module=len(member.parts)) if is_submodule else member
        return self._plus(f"[{summary(key)}]")


def _held(value: object) -> SourceText:
    """Names an object that a strict guard reaches as a constant, and not from the call's locals."""
    if isinstance(value, weakref.ref):
        return SourceText((_name(value()),), role="class")
    if isinstance(value, types.ModuleType):
        return SourceText((value.__name__,))
    if not isinstance(value, dict):
        return SourceText((summary(value),))
    title = dict.get(value, "__name__")
    return SourceText((title,) if isinstance(title, str) and title != "__main__" else (), role="namespace")


def _name(value: object) -> str:
    if isinstance(value, type):
        return class_name(value)
    if isinstance(value, types.FunctionType):
        return value.__qualname__.rpartition("<locals>.")[2]
    return "<a freed object>" if value is None else str(getattr(value, "_qualname", None) or summary(value))


def keys_by_index(node: _core.Node) -> dict[int, object]:
    """For a dict that is guarded by position, the keys that must equal a constant."""
    return {
        step.arguments[0]: guard.expected
        for step, child in node.edges
        if step.kind == steps.DictKeyAt.name
        for guard in map(GuardKind.of, child.guards)
        if isinstance(guard, guards.Equals)
    }


class Speller:
    """Spells the sources of one tree.

    Args:
        namespace: The address of the globals whose names need no prefix.
        aliases: What users call a variable, or an item of one, such as `("args", 0)` of a wrapper.
    """

    def __init__(self, tree: _core.Tree, namespace: int, aliases: Mapping[tuple[object, ...], str]) -> None:
        self._tree = tree
        self._namespace = namespace
        self._aliases = aliases
        self._keys: dict[_core.Node, dict[int, object]] = {}

    def at(self, position: int) -> SourceText:
        source, parent = SourceText(), self._tree.root
        for step, node in self._tree.path(position):
            source, parent = self._follow(source, self.by_key(parent, step)), node
        return source

    def all(self) -> Iterator[tuple[SourceText, _core.Node]]:
        """In the order of their positions."""
        pending = [(SourceText(), self._tree.root)]
        while pending:
            source, node = pending.pop()
            yield source, node
            pending += [
                (self._follow(source, self.by_key(node, step)), it) for step, it in reversed(node.edges)
            ]

    def by_key(self, parent: _core.Node, native: _core.Step) -> StepKind:
        """Turn a step to a dict's n-th value into a step by key, which is what users would write."""
        if not isinstance(step := StepKind.of(native), steps.DictValueAt):
            return step
        if parent not in self._keys:
            self._keys[parent] = keys_by_index(parent)
        return steps.DictItem(self._keys[parent][step.index]) if step.index in self._keys[parent] else step

    def _follow(self, source: SourceText, step: StepKind) -> SourceText:
        match step:
            case steps.Local(name):
                return SourceText((self._aliases.get((name,), name),))
            case steps.Item(int(index)) if name := self._aliases.get((*source.parts, index), ""):
                return SourceText((name,))
            case steps.Constant(value) if not isinstance(value, dict):
                return _held(value)
            case steps.Constant(dict(table)) if id(table) != self._namespace:
                if isinstance(title := dict.get(table, "__name__"), str):
                    return SourceText((title,), role="namespace")
                return SourceText(role="held", held=table)
            case steps.Constant() | steps.Locals():
                return SourceText(role="namespace")
        return source.then(step)
