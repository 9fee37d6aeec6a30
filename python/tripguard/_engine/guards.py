"""Every kind of guard. `src/guard/*_guards.cpp` has the C++ type of each, and `kinds` explains the form."""

import math
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from tripguard import _core
from tripguard._engine import kinds, steps
from tripguard._engine.kinds import ABSENT, PRESENT, UNKNOWN, Address, Described, GuardKind, Mismatch
from tripguard._engine.objects import Fields, SameFields, is_same, real_keys

Found = Iterable[Mismatch]


class Type(GuardKind):
    address: Address
    requirement = "type is {address}"

    def mismatches(self, value: Any) -> Found:
        yield Mismatch(kinds.ObjectAt(self.address), type(value), "type({0})", "type")


class UnwrappedType(Type):
    stand_in: type
    attribute: str


class Is(GuardKind):
    address: Address
    requirement = "is {address}"

    def mismatches(self, value: Any) -> Found:
        yield Mismatch(kinds.ObjectAt(self.address), value)


class IsNot(GuardKind):
    address: Address
    requirement = property(lambda self: "is not None" if self.address == id(None) else "is not {address}")

    def mismatches(self, value: Any) -> Found:
        yield Mismatch(
            Described("not None" if self.address == id(None) else "another object"), value, cause="value"
        )


class Equals(GuardKind):
    expected: object
    requirement = "== {expected}"

    def mismatches(self, value: Any) -> Found:
        yield Mismatch(self.expected, value)


class Exact(Equals):
    """Equal, and with the same types at every depth."""


class SameBits(Equals):
    """A float or a complex number with the same bits."""


class FloatNan(GuardKind):
    def mismatches(self, value: Any) -> Found:
        yield Mismatch(math.nan, value, cause="number")


class ComplexNan(FloatNan):
    """Either part is NaN."""


class LacksAttribute(GuardKind):
    attribute: str
    requirement = "lacks {attribute!r}"

    def mismatches(self, value: Any) -> Found:
        yield Mismatch(ABSENT, PRESENT, steps.Attribute(self.attribute), "attribute")


class NoOwnAttribute(LacksAttribute):
    """A tensor's own `__dict__` lacks it."""


class TypeLacks(LacksAttribute):
    """No class in this class's MRO has it."""


class Unflagged(GuardKind):
    flag: str
    otherwise: kinds.Function | None
    requirement = "dynamic markings"


class Predicate(GuardKind):
    function: kinds.Function

    def mismatches(self, value: Any) -> Found:
        return self.function.mismatches(value) if type(self.function) is SameFields else ()


# Containers.


class Length(GuardKind):
    length: int
    requirement = "len == {length}"

    def mismatches(self, value: Any) -> Found:
        if issubclass(type(value), Sized) and len(value) != self.length:
            yield Mismatch(self.length, len(value), "len({0})", "length")
        else:
            yield Mismatch(Described(f"a container of length {self.length}"), value, cause="value")


class DictLength(Length):
    """The real size of a dict, whatever a subclass's `__len__` returns."""


class Empty(GuardKind):
    or_none: bool

    def mismatches(self, value: Any) -> Found:
        yield Mismatch(Described("empty"), value)


class DictHas(GuardKind):
    wanted: bool
    key: object
    requirement = property(lambda self: "has {key}" if self.wanted else "lacks {key}")

    def mismatches(self, value: Any) -> Found:
        old, new = (PRESENT, ABSENT) if self.wanted else (ABSENT, PRESENT)
        if issubclass(type(value), dict):
            yield Mismatch(old, new, steps.DictItem(self.key), "attribute")
        else:
            yield Mismatch(Described("a dict"), value, cause="value")


class SetHas(GuardKind):
    wanted: bool
    key: object
    requirement = vars(DictHas)["requirement"]

    def mismatches(self, value: Any) -> Found:
        if issubclass(type(value), set | frozenset):
            yield Mismatch(self.wanted, not self.wanted, "{key} in {0}", "value")
        else:
            yield Mismatch(Described("a set"), value, cause="value")


class DictItemIsEmpty(GuardKind):
    key: str
    requirement = "has nothing under {key!r}"

    def mismatches(self, value: Any) -> Found:
        yield Mismatch(ABSENT, value[self.key], steps.DictItem(self.key), "state")


class MappingKeys(GuardKind):
    keys: tuple[object, ...]

    def mismatches(self, value: Any) -> Found:
        yield Mismatch(list(self.keys), list(value), "list({0})", "value")


class DictKeys(GuardKind):
    keys: tuple[object, ...]
    values: tuple[object, ...] | None

    def mismatches(self, value: Any) -> Iterator[Mismatch]:
        """Without `values`, a removed key is reported by the guard on its value, and not here."""
        now = real_keys(value) if issubclass(type(value), dict) else None
        if now is None or not all(map(_core.is_constant, now)):
            yield Mismatch(self.keys, value if now is None else now, "{0}.keys()")
        else:
            known, present = set(self.keys), set(now)
            for key in (it for it in now if it not in known):
                yield Mismatch(ABSENT, dict.__getitem__(value, key), steps.DictItem(key))
            remaining = tuple(it for it in self.keys if it in present)
            if not is_same(tuple(it for it in now if it in known), remaining):
                yield Mismatch(self.keys, now, "{0}.keys()")
        for key, old in zip(self.keys, self.values or (), strict=False):
            if not is_same(new := dict.get(value, key, ABSENT), old):
                yield Mismatch(old, new, steps.DictItem(key))


class KeysWithin(GuardKind):
    names: frozenset[str]

    def mismatches(self, value: Any) -> Found:
        added = [(name, it) for name, it in dict.items(value) if name not in self.names]
        return (Mismatch(ABSENT, it, steps.Attribute(str(name))) for name, it in added)


class DictIs(GuardKind):
    addresses: tuple[Address, ...]

    def mismatches(self, value: Any) -> Found:
        yield Mismatch(UNKNOWN, Described("written to"), cause="value")


class DictStamp(GuardKind):
    stamp: kinds.Function
    expected: int
    mismatches = DictIs.mismatches


class Ordered(GuardKind):
    permutation: tuple[int, ...]

    def mismatches(self, value: Any) -> Found:
        yield Mismatch(UNKNOWN, list(value), "list({0})", "value")


class Members(GuardKind):
    members: frozenset[object]

    def mismatches(self, value: Any) -> Found:
        yield Mismatch(set(self.members), value)


class MembersInOrder(GuardKind):
    members: tuple[object, ...]

    def mismatches(self, value: Any) -> Found:
        yield Mismatch(list(self.members), list(value), "list({0})", "value")


class TupleIteratorLength(GuardKind):
    length: int


class RangeIterator(GuardKind):
    rest: range


# Tensors. `tripguard._torch.tensors` fills in their arguments.


class Tensor(GuardKind):
    address: Address
    keys: int
    through_thread: bool
    dtype_code: int
    device_index: int
    requires_grad: bool
    sizes: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    # The fields below are for reports and for the public-API fallback. C++ does not read them.
    dtype: object
    device: object
    layout: object
    read: Callable[[Any], Fields]

    @property
    def requirement(self) -> str:  # type: ignore[override]
        dtype, grad = str(self.dtype).removeprefix("torch."), ", requires_grad" * self.requires_grad
        return f"{{address}} {dtype} {extents(self.sizes)}{grad}"

    def mismatches(self, value: Any) -> Found:
        if id(type(value)) != self.address:
            return Type(self.address).mismatches(value)
        now = dict(self.read(value))
        if self.through_thread:
            now["dispatch_keys"] = _core.effective_keys(now["dispatch_keys"])
        strides = self.strides if str(self.layout) == "torch.strided" else None
        old = (self.dtype, self.device, self.layout, self.requires_grad, self.sizes, strides, self.keys)
        return SameFields(lambda _: now.items(), tuple(zip(now, old, strict=True))).mismatches(value)


def extents(sizes: tuple[int | None, ...]) -> str:
    return f"({', '.join('*' if size is None else str(size) for size in sizes)})"


class DataPointer(GuardKind):
    pointer: int
    dtype_code: int
    element_size: int
    read: kinds.Function

    def mismatches(self, value: Any) -> Found:
        try:
            return [Mismatch(self.pointer, self.read(value), "{0}.data_ptr()")]
        except TypeError:
            return [Mismatch(Described(f"a tensor with data at {self.pointer:#x}"), value)]


class TensorPlace(GuardKind):
    storage: int
    offset: int
    dtype_code: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]


class DispatchKeys(GuardKind):
    keys: int


# The thread, the process and the whole scope.


class Check(GuardKind):
    check: kinds.Query
    requirement = "grad mode, autocast and other global state"


class ScopePredicate(GuardKind):
    function: kinds.Function


class NoSavedHooksOr(GuardKind):
    check: kinds.Function
    requirement = "saved tensor hooks"


class Versioned(GuardKind):
    version: kinds.Query
    check: kinds.Function


class FunctionModes(GuardKind):
    mode_at: kinds.Function
    addresses: tuple[Address, ...]
    requirement = "torch function modes"


class FrameGlobals(GuardKind):
    code: Address
    frame_size: int
    namespace: Address
    requirement = "the function's globals are the same"

    def mismatches(self, value: Any) -> Found:
        yield Mismatch(UNKNOWN, Described("another dict"), "__globals__", "function")
