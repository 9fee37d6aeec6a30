"""Random object graphs, with fresh classes and functions. Values are few, so that look-alikes are common."""

import collections
import sys
import types
import weakref

NAMES = ("a", "b", "c")
KEYS = (*NAMES, 1, (1, 2))


class Collider:
    """A key that is equal to a str, or only has its hash."""

    def __init__(self, text, equal):
        self.text, self.equal = text, equal

    def __hash__(self):
        return hash(self.text)

    def __eq__(self, other):
        return self is other or (self.equal and other == self.text)


class DataDescriptor:
    def __get__(self, instance, owner=None):
        return 1.5

    def __set__(self, instance, value):
        pass


def _getters(captured):
    """Functions that the prover follows. All have one cell, so they can swap their code."""

    def field(self):
        return self.z if captured is not Ellipsis else None

    def cell(self):
        return captured

    def from_globals(self):
        return setting if captured is not Ellipsis else None  # noqa: F821

    def branching(self):
        if hasattr(self, "z") and not self.__dict__.get("b"):
            return getattr(self, "y", captured)
        raise AttributeError("nothing here")

    def indexing(self):
        return self.z[0] if self.z and captured != 1 else type(self).__name__

    return field, cell, from_globals, branching, indexing


GETTER_CODE = [function.__code__ for function in _getters(None)]


def fall_back(self, name):
    """What `nn.Module.__getattr__` does."""
    if "store" in self.__dict__:
        store = self.__dict__["store"]
        if name in store:
            return store[name]
    raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")


def _renaming_class(base):
    class Renaming(base):
        aliases = {"a": "b"}  # noqa: RUF012

        def __getattribute__(self, name):
            if name != "aliases" and name in super().__getattribute__("aliases"):
                name = super().__getattribute__("aliases")[name]
            return super().__getattribute__(name)

    return Renaming


class Graphs:
    """Makes values. It holds none but its classes, so a value that is replaced is really freed."""

    def __init__(self, random):
        self.random = random
        self.globals = {"setting": 0.5, "__name__": __name__}
        self.metaclasses = [type(name, (type,), {}) for name in ("Meta", "OtherMeta")]
        self.bases = [self.metaclasses[0](name, (), {"c": self.leaf()}) for name in ("Base", "OtherBase")]
        base, stranger = self.bases

        class Adopting(self.metaclasses[0]):
            def mro(cls):
                # Before 3.13, CPython's own method cache serves the freed attributes of a stranger.
                return [cls, stranger, base, object] if sys.version_info >= (3, 13) else super().mro()

        self.classes = [
            self.new_class(),
            self.new_class(),
            self.new_class({"__getattr__": fall_back}),
            _renaming_class(base),
            Adopting("Adopted", (base,), {}),
        ]
        self.slotted = [type(name, (), {"__slots__": NAMES}) for name in ("Slotted", "OtherSlotted")]
        self.makers = [
            *(self.instance, self.instance, self.instance, self.slotted_instance, self.module),
            *(self.dict, self.dict, self.ordered, self.list, self.list, self.tuple, self.set, self.deque),
            *(self.function, self.cell, self.new_class, self.weak),
        ]

    def leaf(self):
        number = self.random.randrange(2)
        match self.random.randrange(7):
            case 0 | 1:
                return number + 0.5
            case 2:
                return number + 1000
            case 3:
                return "text" + str(number)
            case 4:
                return (number, number + 0.5)
        return self.random.choice((None, True, 0, 1, 1.0, -0.0, 0.0))

    def value(self, depth):
        if depth <= 0 or self.random.random() < 0.25:
            return self.leaf()
        return self.random.choice(self.makers)(depth=depth - 1)

    def _parts(self, keys, depth):
        return [(key, self.value(depth)) for key in self.random.sample(keys, self.random.randint(1, 3))]

    def _filled(self, holder, names, depth):
        return _with(holder, self._parts(names, depth))

    def getter(self, depth=0):
        closure = (types.CellType(self.value(depth)),)
        return types.FunctionType(self.random.choice(GETTER_CODE), self.globals, closure=closure)

    def class_attribute(self, depth=0):
        match self.random.randrange(9):
            case 0 | 1 | 2:
                return property(self.getter(depth))
            case 3:
                return self.random.choice((staticmethod, classmethod))(self.getter())
            case 4:
                return self.random.choice((DataDescriptor(), self.getter(), self.slotted[0].__dict__["a"]))
        return self.value(depth)

    def new_class(self, members=(), depth=0):
        members = dict(members)
        if self.random.random() < 0.7:
            members[self.random.choice(NAMES)] = self.random.choice((property(self.getter()), self.leaf()))
        return type(self.bases[0])("Made", (self.bases[0],), members)

    def instance(self, depth):
        made = self.random.choice(self.classes)()
        if "__getattr__" in vars(type(made)):
            made.store = dict(self._parts(NAMES, depth))
        made.z = self.value(min(depth, 1))
        return self._filled(made, NAMES, depth)

    def slotted_instance(self, depth):
        return self._filled(self.random.choice(self.slotted)(), NAMES, depth)

    def module(self, depth):
        return self._filled(types.ModuleType("made"), NAMES, depth)

    def dict(self, depth):
        return dict(self._parts(self.random.choice((NAMES, KEYS)), depth))

    def ordered(self, depth):
        return collections.OrderedDict(self._parts(NAMES, depth))

    def list(self, depth):
        if self.random.random() < 0.1:  # long enough to be compared as one run of words
            return [self.leaf()] * 20
        return [self.value(depth) for _ in range(self.random.randrange(4))]

    def tuple(self, depth):
        return tuple(self.list(depth))

    def set(self, depth):
        return self.random.choice((set, set, frozenset))(self.random.sample(KEYS, 2))

    def deque(self, depth):
        return collections.deque(self.list(depth))

    def cell(self, depth):
        return types.CellType(self.value(depth))

    def function(self, depth):
        made = self.getter(depth)
        made.__defaults__, made.__kwdefaults__ = (self.value(depth),), {"a": self.value(depth)}
        return made

    def weak(self, depth):
        referent = self.instance(depth)
        return [weakref.ref(referent), referent]

    def blueprint(self, old):
        """A function that makes a look-alike of `old`, which it does not keep alive."""
        kind, random = type(old), self.random

        def nearly(parts):
            if parts and random.random() < 0.5:
                parts[random.randrange(len(parts))] = self.leaf()
            return parts

        if kind in (list, tuple, collections.deque):
            items = nearly(list(old))
            kind = random.choice((kind, kind, list, tuple))
            return lambda: kind(items)
        if kind in (dict, collections.OrderedDict):
            items = list(zip(dict.keys(old), nearly(list(dict.values(old))), strict=True))
            return lambda: kind(items)
        if kind in self.slotted or isinstance(kind, tuple(self.metaclasses)):
            in_slots = kind in self.slotted
            names = [it for it in NAMES if hasattr(old, it)] if in_slots else list(_instance_dict(old))
            values = [getattr(old, it) if in_slots else _instance_dict(old)[it] for it in names]
            parts = list(zip(names, nearly(values), strict=True))
            kind = random.choice((kind, kind, random.choice(self.slotted if in_slots else self.classes)))
            return lambda: _with(kind(), parts)
        if kind is types.CellType:
            return lambda: self.cell(0)
        if kind is types.FunctionType:
            return lambda: self.function(0)
        if kind is float:
            return lambda: random.randrange(2) + 0.5
        return self.new_class if isinstance(old, type) else self.leaf


def _instance_dict(instance):
    return object.__getattribute__(instance, "__dict__")


def _with(made, parts):
    for name, value in parts:
        try:
            setattr(made, name, value)
        except (AttributeError, TypeError):  # a descriptor, or a key that is no str
            continue
    return made
