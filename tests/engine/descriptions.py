"""Random guard trees that hold of a given graph."""

import collections
import itertools
import operator
import types
import weakref

from tripguard import _core
from tripguard._core import Step
from tripguard._engine import relations, steps
from tripguard._engine.builder import TreeBuilder
from tripguard._engine.expressions import apply

from .graphs import KEYS, NAMES
from .support import pad, widen


def _steps(kind, arguments):
    return [Step(kind, argument) for argument in arguments]


_ATTRIBUTES = _steps("attribute", NAMES)
_INDICES = range(3)
TYPE, INSTANCE_DICT = Step("type"), Step("instance_dict")
STEPS = {
    "instance": [
        *_ATTRIBUTES * 3,
        *_steps("generic_attribute", NAMES),
        *_steps("attribute", ("__dict__", "__class__")),
        *(TYPE, INSTANCE_DICT),
    ],
    "slotted": [*_ATTRIBUTES, *_ATTRIBUTES, TYPE],
    "module": [*_ATTRIBUTES, INSTANCE_DICT],
    "class": [
        *_ATTRIBUTES,
        *_steps("type_lookup", NAMES),
        *_steps("attribute", ("__name__", "__mro__", "__bases__")),
        *(TYPE, Step("type_mro")),
    ],
    "dict": [
        *_steps("dict_item", KEYS),
        *_steps("item", KEYS),
        *_steps("dict_key_at", _INDICES),
        *_steps("dict_value_at", _INDICES),
    ],
    "list": [*_steps("list_item", _INDICES), *_steps("item", (0, -1))],
    "tuple": [*_steps("tuple_item", _INDICES), *_steps("item", (0, -1))],
    "deque": _steps("item", (0, -1)),
    "set": _steps("set_item", (0, 1)),
    "cell": [Step("attribute", "cell_contents")],
    "weakref": [Step("referent")],
    "function": [
        *map(Step, ("code", "closure", "defaults", "kwdefaults")),
        *_steps("attribute", ("__code__", "__defaults__", "__kwdefaults__", "__name__", "__closure__")),
    ],
    "method": [Step("code"), Step("attribute", "__self__")],
    "property": [Step("attribute", "fget")],
    "code": [Step("attribute", "co_name")],
}
STEPS["ordered"] = STEPS["dict"]
_KINDS = {
    dict: "dict",
    collections.OrderedDict: "ordered",
    list: "list",
    tuple: "tuple",
    collections.deque: "deque",
    set: "set",
    frozenset: "set",
    property: "property",
    weakref.ref: "weakref",
    types.CellType: "cell",
    types.CodeType: "code",
    types.FunctionType: "function",
    types.MethodType: "method",
    types.ModuleType: "module",
}


def fetch(value, path):
    """Raises LookupError if the path leads nowhere."""
    for step in path:
        value = step(value)
    return value


class Description:
    """A tree over `x`, and the paths to the values that it reads, by kind."""

    steps = STEPS

    def __init__(self, graphs, root):
        self.graphs, self.random = graphs, graphs.random
        self.paths = collections.defaultdict(list)
        self.expected_lists = []
        self.named = []  # a guard that names an address is valid only while that object lives
        self._found = []
        self._budget = self.random.choice((6, 12, 24))
        builder = TreeBuilder()
        self._describe(pad(builder.root.at(steps.Local("x", 0))), root, ())
        outputs = self.random.sample(self._found, min(2, len(self._found)))
        self._relate(builder)
        self.tree = builder.build([place for place, _, _ in outputs]).tree
        self.output_paths = [path for _, _, path in outputs]
        del self._found

    def kind_of(self, value):
        kind = type(value)
        if kind in _KINDS:
            return _KINDS[kind]
        if issubclass(kind, type):
            return "class"
        if kind in self.graphs.slotted:
            return "slotted"
        return "instance" if type(kind) is not type else None

    def _describe(self, place, value, path):
        random, kind = self.random, self.kind_of(value)
        self._found.append((place, value, path))
        self.paths[kind].append(path)
        if kind == "instance":
            self.paths["class"].append((*path, TYPE))
            self.paths["dict"].append((*path, INSTANCE_DICT))
        for arguments in self.guards(kind, value):
            if random.random() < 0.6 and (guard := _core.Guard(*arguments))(value):
                place.guards[guard] = None
        self.add_more(place, value)
        if random.random() < 0.05:
            widen(place)
        steps = self.steps.get(kind, ())
        for step in random.sample(steps, min(len(steps), 5 if len(path) < 2 else 3)):
            if self._budget > 0 and len(path) < 6 and step not in place.children:
                try:
                    part = step(value)
                except LookupError:
                    continue
                self._budget -= 1
                self._describe(place.follow(step), part, (*path, step))

    def add_more(self, place, value):
        """For subclasses."""

    def guards(self, kind, value):
        """Candidates. Those that fail are dropped."""
        random = self.random
        if random.random() < 0.4:
            self.named.append(type(value))
            yield "type", id(type(value))
        if kind in ("code", "class") or random.random() < 0.1:
            self.named.append(value)
            yield "is", id(value)
        if _core.is_constant(value):
            yield "equals", value
            yield "exact", value
        elif kind in ("list", "tuple"):
            yield "length", len(value)
            if all(_core.is_constant(it) or type(it) is list for it in value):
                expected = type(value)(list(it) if type(it) is list else it for it in value)
                self.expected_lists += [it for it in (expected, *expected) if type(it) is list]
                yield random.choice(("equals", "exact")), expected
        elif kind in ("dict", "ordered"):
            yield "dict_length", len(value)
            yield "dict_has", random.random() < 0.5, random.choice(KEYS)
            if random.random() < 0.2:
                self.named.append(parts := list(itertools.chain(*dict.items(value))))
                yield "dict_is", tuple(map(id, parts))
                yield "mapping_keys", tuple(dict.keys(value))
            if kind == "ordered":
                yield "ordered", tuple(range(len(value)))
        elif kind in ("set", "deque"):
            yield "length", len(value)
            yield "set_has", random.random() < 0.5, random.choice(KEYS)
        elif kind is not None:
            yield "lacks_attribute", random.choice(NAMES)
            if kind == "class":
                yield "type_lacks", random.choice(NAMES)

    def _relate(self, builder):
        chosen = self.random.sample(self._found, min(3, len(self._found)))
        places = [place for place, _, _ in chosen]
        labels = [[id(it) for _, it, _ in chosen].index(id(value)) for _, value, _ in chosen]
        # A path that makes a new object each time would give no steady answer.
        if all(type(value) not in (int, str, types.MethodType) for _, value, _ in chosen):
            builder.relate(None, places, relations.Apart(labels, False))
            if len(labels) > 1 and labels[1] == 0:
                builder.relate(None, places[:2], relations.Same())
        numbers = [(place, value) for place, value, _ in self._found if type(value) in (int, float)]
        if numbers:
            (first, a), (second, b) = self.random.choices(numbers, k=2)
            total = apply(operator.add, ("operand", 0), ("operand", 1))
            program = apply(operator.eq, total, ("constant", a + b))
            builder.relate(None, (first, second), relations.Expression(program))
            builder.relate(None, [first], relations.Predicate(lambda it: it == a))
