"""Sources as users write them: `self.layers[3].weight`, and not `L['self']._modules['layers']...`."""

import re
import types
import weakref
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from tripguard import _core
from tripguard._dynamo.draft import Note
from tripguard._dynamo.functions import Function
from tripguard._dynamo.summaries import class_name, clipped, summary

_MEMBER_TABLES = ("_modules", "_parameters", "_buffers")
_SUFFIXES = {
    "type_mro": ".__mro__",
    "code": ".__code__",
    "closure": ".__closure__",
    "defaults": ".__defaults__",
    "kwdefaults": ".__kwdefaults__",
    "type": ".__class__",
    "referent": "()",
    "call": "()",
    "grad": ".grad",
    "storage_offset": ".storage_offset()",
    "storage": ".untyped_storage()",
    "size": ".size({})",
    "stride": ".stride({})",
    "set_item": "<member {}>",
    "tuple_iterator_item": "<item {}>",
    "dict_key_at": "<key {}>",
    "dict_value_at": "<value {}>",
}
_TEXT_RULES = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\bG\['__import_(\w+)'\]", lambda found: found[1].replace("_dot_", ".")),
        (r"\b[LG]\['(\w+)'\]", r"\1"),
        (r"\._(?:modules|parameters|buffers)\['(\d+)'\]", r"[\1]"),
        (r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1"),
        (r"\.(size|stride)\(\)\[(\d+)\]", r".\1(\2)"),
        (r"___as_tensor\(([^()]*)\)\.item\(\)", r"\1"),
        (r"\b__main__\.", ""),
    )
]


class Source(NamedTuple):
    parts: tuple[str, ...] = ()
    module: int = 0
    """How many of the parts lead to the innermost submodule."""
    role: Literal["", "members", "namespace", "held", "class", "environment", "secret"] = ""
    """What the next step has to know. The keys of `members` and of a `namespace` are written as names."""
    held: Any = None

    def __str__(self) -> str:
        return "".join(self.parts)

    def then(self, part: str) -> "Source":
        return Source((*self.parts, part if self.parts else part.removeprefix(".")), self.module)


def condition(note: Note) -> str:
    """Dynamo's own text for a guard."""
    text = re.split(r"\s+# ", note.verbose_parts[0], maxsplit=1)[0] if note.verbose_parts else ""
    text = text[:2000]
    for pattern, replacement in _TEXT_RULES:
        text = pattern.sub(replacement, text)
    return clipped(text.strip(), 200)


def _attribute(source: Source, name: str) -> Source:
    if not source.parts and name.startswith("__import_"):
        module = name.removeprefix("__import_").replace("_dot_", ".")
        return Source() if module == "__main__" else Source((module,))
    if not source.parts and name.startswith(("__builtins_dict__", "___unnamed_scope")):
        return Source(role="namespace")
    if name == "_data" and source.parts[-1:] in ((".environ",), ("environ",)):
        return source._replace(role="environment")
    further = source.then(f".{name}")
    return further._replace(role="members") if name in _MEMBER_TABLES else further


def _held(value: object) -> Source:
    """Strict guards reach classes and modules through a table of their own."""
    if isinstance(value, weakref.ref):
        kind = value()
        return Source((class_name(kind) if isinstance(kind, type) else "<a freed class>",), role="class")
    if isinstance(value, types.ModuleType):
        return Source((value.__name__,))
    return Source(role="namespace") if isinstance(value, dict) else Source((summary(value),))


def item(source: Source, key: object) -> Source:
    if source.role == "held" and key in source.held:
        return _held(source.held[key])
    if source.role == "environment":
        name = key.decode(errors="backslashreplace") if isinstance(key, bytes) else key
        return source.then(f"[{summary(name)}]")._replace(role="secret")
    if type(key) is str and source.role in ("members", "namespace"):
        table = source.parts[-1] if source.parts else ""
        owner = Source(source.parts[:-1], source.module) if source.role == "members" else source
        if key.isidentifier() and len(key) < 200:
            member = _attribute(owner, key)
        elif table == "._modules":
            member = owner.then(f"[{key if key.isascii() and key.isdigit() else summary(key)}]")
        else:
            return source.then(f"[{summary(key)}]")
        return member._replace(module=len(member.parts)) if table == "._modules" else member
    return source.then(f"[{summary(key)}]")


class Speller:
    """Spells the sources of one tree."""

    def __init__(self, tree: _core.Tree, function: Function) -> None:
        self._tree = tree
        self._function = function
        self._keys: dict[_core.Node, dict[int, object]] = {}

    def at(self, position: int) -> Source:
        source, parent = Source(), self._tree.root
        for step, node in self._tree.path(position):
            source, parent = self._follow(source, parent, step), node
        return source

    def all(self) -> Iterator[tuple[Source, _core.Node]]:
        """In the order of their positions."""
        pending = [(Source(), self._tree.root)]
        while pending:
            source, node = pending.pop()
            yield source, node
            pending += [(self._follow(source, node, step), child) for step, child in reversed(node.edges)]

    def keys(self, node: _core.Node) -> dict[int, object]:
        """The keys of a dict that is guarded in order, by their indices."""
        if node not in self._keys:
            self._keys[node] = {
                step.arguments[0]: guard.arguments[0]
                for step, child in node.edges
                if step.kind == "dict_key_at"
                for guard in child.guards
                if guard.kind == "equals"
            }
        return self._keys[node]

    def _constant(self, value: object) -> Source:
        if not isinstance(value, dict):
            return _held(value)
        if id(value) == self._function.namespace:
            return Source(role="namespace")
        if isinstance(name := dict.get(value, "__name__"), str):
            return Source((name,), role="namespace")
        return Source(role="held", held=value)

    def _follow(self, source: Source, parent: _core.Node, step: _core.Step) -> Source:
        kind, argument = step.kind, next(iter(step.arguments), None)
        match kind:
            case "local":
                return Source(("self" if argument == self._function.receiver else str(argument),))
            case "locals":
                return Source(role="namespace")
            case "constant":
                return self._constant(argument)
            case "attribute" | "generic_attribute" | "type_lookup":
                return _attribute(source, str(argument))
            case "instance_dict" | "type_dict":
                return source.then(".__dict__")._replace(role="members")
            case "item" | "tuple_item" if source.parts == (self._function.packed,):
                name = dict(enumerate(self._function.parameters)).get(step.arguments[0])
                return item(source, argument) if name is None else Source((name,))
            case "item" | "dict_item" | "list_item" | "tuple_item":
                return item(source, argument)
            case "dict_value_at" if argument in self.keys(parent):
                return item(source, self.keys(parent)[step.arguments[0]])
            case "referent" if source.role == "class":
                return source._replace(role="")
        return source.then(_SUFFIXES.get(kind, "<derived>").format(argument))
