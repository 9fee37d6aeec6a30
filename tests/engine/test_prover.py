"""The prover gives what Python gives, runs no Python where it succeeds, and leaves the rest live."""

import builtins
import functools
import sys
import types
import weakref

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from tripguard._core import Entry
from tripguard._engine import guards, steps

from .graphs import fall_back
from .support import LONG_STEPS, SEED, Box, Plain, Subject

MARK = Plain()


class Base:
    inherited = 5

    @property
    def getter(self):
        return self.a

    def method(self, value):
        return value

    @classmethod
    def of_class(cls):
        return cls.inherited

    @staticmethod
    def static(value):
        return value


def holder_with(body):
    """An object whose property `result` has this body."""
    indented = "".join(f"\n            {line}" for line in body.splitlines())
    source = f"""
def make(captured):
    class Holder(Base):
        @property
        def result(self):{indented}
    return Holder
"""
    scope = {"Base": Base, "MARK": MARK, "setting": 3, "__builtins__": dict(vars(builtins))}
    exec(source, scope)
    made = scope["make"](4)()
    vars(made).update(a=1, zero=0, none=None, items=[7, MARK], table={"k": 8}, empty=[], name="a")
    return made, scope


def subject_for(holder):
    subject = Subject()
    subject.outputs = [subject.x.at(steps.Attribute("result"))]
    return subject.arm(holder)


FOLLOWED = [
    "return self.a",
    "return MARK",
    "return captured",
    "return setting",
    "return self.zero or self.none or self.a",
    "return self.a and self.empty and MARK",
    "return not self.table",
    "return self.a if self.none is None else 2",
    "return self.a if self.none is not None else 2",
    "return self.a == 1.0",
    "return self.name != 'a'",
    "return self.items[-1]",
    "return self.table['k']",
    "return self.table.get('j', MARK)",
    "return 'k' not in self.table",
    "return self.name in ('a', 'b')",
    "return self.name in {'c', 'b'}",
    "return getattr(self, self.name)",
    "return getattr(self, 'absent', 2)",
    "return hasattr(self, 'method')",
    "return type(self).__name__",
    "return self.__class__.inherited",
    "return self.__dict__['a']",
    "return object.__getattribute__(self, 'a')",
    "return super().getter",
    "return super(Holder, self).method(MARK)",
    "return self.of_class()",
    "return self.static(self.a)",
    "first = self.a\nsecond = self.zero\nfirst = second\nreturn first",
    "if (found := self.none) is None:\n    found = MARK\nreturn found",
    "try:\n    return self.a\nexcept AttributeError:\n    return 2",
]
LEFT_LIVE = [
    "return len(self.items)",
    "return self.a + 1",
    "return self.a < 2",
    "return self.a in self.items",
    "return self.a in range(3)",
    "return self.method(value=2)",
    "return f'{self.name}' == 'a'",
    "self.zero = 0\nreturn 2",
    "for item in self.items:\n    return item",
    "return (lambda: self.a)()",
    "try:\n    return self.absent\nexcept AttributeError:\n    return 2",
    "try:\n    return self.table['j']\nexcept KeyError:\n    return 2",
]


@pytest.mark.parametrize("body", FOLLOWED + LEFT_LIVE)
def test_the_result_is_pythons(body):
    holder, _ = holder_with(body)
    subject = subject_for(holder)
    assert subject.entry.outputs({"x": holder})[0] is holder.result
    assert (subject.python_calls(holder) == []) == (body in FOLLOWED)


@pytest.mark.parametrize(
    "body",
    [
        "super(int, self)\nreturn 2",
        "super(self.a, self)\nreturn 2",
        "return self.method()",
        "return self.items[2]",
        "if self.zero:\n    late = 1\nreturn late",
        "return undefined",
        "return self.result",
        "raise AttributeError('no')",
        "return object.__getattribute__(self, 1)",
        "return dict.get(self, 'a')",
    ],
)
def test_what_raises_never_passes(body):
    holder, _ = holder_with(body)
    subject = Subject()
    subject.x.at(steps.Attribute("result"))
    assert not any(Entry(subject.entry.tree).check({"x": holder}) for _ in range(4))


@pytest.mark.parametrize(
    ("body", "name", "replacement"),
    [
        ("return getattr(self, 'a')", "getattr", lambda *_: 2),
        ("return hasattr(self, 'a')", "hasattr", lambda *_: 2),
        ("return type(self)", "type", lambda _: 2),
        ("return super().getter", "super", lambda: Plain(getter=2)),
    ],
)
@pytest.mark.parametrize("where", ["globals", "builtins"])
def test_a_builtin_is_replaced(body, name, replacement, where):
    holder, scope = holder_with(body)
    subject = subject_for(holder)
    (scope if where == "globals" else scope["__builtins__"])[name] = replacement
    assert subject.entry.outputs({"x": holder}) == [2]


def test_another_super_is_called_without_arguments():
    holder, scope = holder_with("return super().getter")
    scope["super"] = lambda kind, instance: super(kind, instance)
    subject = Subject()
    subject.x.at(steps.Attribute("result"))
    assert not any(Entry(subject.entry.tree).check({"x": holder}) for _ in range(4))


def test_absence_is_proven_through_a_fallback():
    holder = type("Hooked", (), {"__getattr__": fall_back})()
    holder.store = {}
    subject = Subject()
    subject.x.require(None, guards.LacksAttribute("a"))
    assert subject.arm(holder).python_calls(holder) == []
    holder.store["a"] = None
    assert not subject.check(holder)


def test_a_module_fallback_is_followed():
    module, table = types.ModuleType("lazy"), {"a": 1}
    module.__getattr__ = lambda name: table[name]
    subject, box = Subject(), Box(module)
    subject.value.at(steps.Attribute("a")).require(None, guards.Equals(1))
    # From 3.15 a lazy import could give the module that attribute at any time, so the access stays live.
    assert subject.arm(box).python_calls(box) == ([] if sys.version_info < (3, 15) else ["<lambda>"])
    table["a"] = 2
    assert not subject.check(box)


class Redirecting(Base):
    def __getattribute__(self, name):
        if name == "method":
            return super().__getattribute__("target").method
        return super().__getattribute__(name)


def bound_parts(name):
    subject = Subject()
    method = subject.x.at(steps.Attribute(name))
    subject.outputs = [method.at(steps.Attribute("__func__")), method.at(steps.Attribute("__self__"))]
    return subject


@pytest.mark.parametrize("name", ["method", "of_class"])
def test_a_method_is_bound_without_running_python(name):
    holder = Redirecting()
    holder.target = Base()
    subject, expected = bound_parts(name).arm(holder), getattr(holder, name)
    assert subject.python_calls(holder) == []
    assert subject.entry.outputs({"x": holder}) == [expected.__func__, expected.__self__]


@pytest.mark.parametrize(
    "change",
    [
        lambda holder: setattr(holder, "target", type(holder.target)()),
        lambda holder: setattr(type(holder.target), "method", lambda self: None),
        lambda holder: setattr(holder.target, "method", Base().method),
        lambda holder: setattr(holder.target, "__class__", type("Other", (Base,), {"method": lambda _: 1})),
    ],
)
def test_a_bound_method_follows_its_function_and_its_object(change):
    holder = Redirecting()
    holder.target = type("Target", (Base,), {})()
    subject, before = bound_parts("method").arm(holder), weakref.ref(holder.target)
    change(holder)
    assert before() in (None, holder.target)
    assert subject.entry.outputs({"x": holder}) == [holder.method.__func__, holder.method.__self__]


def test_a_descriptor_in_python_stays_live():
    class Cached:
        a = functools.cached_property(lambda self: self.source)

    holder, subject = Cached(), Subject()
    holder.source = 1
    subject.x.at(steps.Attribute("a")).require(None, guards.Equals(1))
    subject.arm(holder)
    holder.source = 2
    del holder.a
    assert not subject.check(holder)


_FIELDS = ("a", "zero", "none", "items", "table", "empty", "name", "absent")
_ATOMS = (*(f"self.{it}" for it in _FIELDS), "0", "None", "'k'", "captured", "setting", "super().getter")
_FORMS = (
    *(f"({{}} {operator} {{}})" for operator in ("and", "or", "==", "!=", "is", "is not", "in", "not in")),
    *("(not {})", "({} if {} else {})", "{}[{}]", "self.table.get({}, {})", "self.method({})"),
    *("getattr(self, {}, {})", "hasattr(self, {})", "(local := {})", "({} == {} == {})"),
)
_EXPRESSIONS = st.recursive(
    st.sampled_from(_ATOMS),
    lambda parts: st.builds(str.format, st.sampled_from(_FORMS), parts, parts, parts),
    max_leaves=12,
)
_VALUES = st.sampled_from([0, 1, None, "a", "k", (), (0,), [], [0], {}, {"k": None}, {0: 1}, MARK])


@pytest.mark.filterwarnings("ignore::SyntaxWarning")
@seed(SEED)
@settings(max_examples=max(120, LONG_STEPS // 1000), deadline=None, database=None)
@given(_EXPRESSIONS, _EXPRESSIONS, st.lists(st.tuples(st.sampled_from(_FIELDS), _VALUES), max_size=4))
def test_random_getters(test, result, changes):
    holder, _ = holder_with(f"local = 9\nif {test}:\n    return {result}\nreturn local")
    subject = Subject()
    subject.outputs = [subject.x.at(steps.Attribute("result"))]
    for name, value in [("a", 1), *changes]:
        setattr(holder, name, value)
        try:
            expected = [id(holder.result)]
        except (AttributeError, LookupError, TypeError):
            expected = None
        for _ in range(2):
            outputs = Entry(subject.entry.tree).outputs({"x": holder})
            assert (outputs and [id(outputs[0])]) == expected
