"""Sources: their names, origins and values, and the parser."""

import collections
import copy
import enum
import gc
import pickle
import sys
import types
import weakref

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tripguard import Guards, Origin, Source


class Color(enum.Enum):
    RED = 1
    BLUE = 2


class Mode(enum.Flag):
    READ = 1
    WRITE = 2


class Base:
    gain = 1


class Child(Base):
    gain = 2


def function_with_state(hidden):
    return lambda x, scale=3, *, shift=4: hidden


def local_class():
    class Local:
        pass

    return Local


LOCAL_CLASSES = [local_class(), local_class()]
x, g = Source.local("x"), Source.global_("g")
KEPT = Child()
HERE = f"__load_module({__name__!r})"

VALUES = [
    (x, "L['x']", 5, 5),
    (g, "G['g']", None, "global"),
    (Source.weak_global("weak"), "G['weak']()", None, KEPT),
    (Source.constant("g"), "g", None, "global"),
    (Source.random_value(0), "random_value_0", None, 0.25),
    (x.attr("gain"), "L['x'].gain", Child(), 2),
    (x.attr("a b"), "getattr(L['x'], 'a b')", types.SimpleNamespace(**{"a b": 1}), 1),
    (x.attr("class"), "getattr(L['x'], 'class')", types.SimpleNamespace(**{"class": 1}), 1),
    (x[-1], "L['x'][-1]", [1, 2], 2),
    (x["k"], "L['x']['k']", {"k": 1}, 1),
    (x[1:], "L['x'][slice(1, None, None)]", [1, 2, 3], [2, 3]),
    (x[1, "a"], "L['x'][(1, 'a')]", {(1, "a"): 7}, 7),
    (x[Color.RED], f"L['x'][{HERE}.Color.RED]", {Color.RED: 3}, 3),
    (x[Mode.READ | Mode.WRITE], f"L['x'][{HERE}.Mode(3)]", {Mode(3): 3}, 3),
    (x[int], "L['x'][__load_module('builtins').int]", {int: 4}, 4),
    (x[g], "L['x'][G['g']]", {"global": 6}, 6),
    (x.ordered_item("k"), "___odict_getitem(L['x'], 'k')", collections.OrderedDict(k=1), 1),
    (x.ordered_item(g), "___odict_getitem(L['x'], G['g'])", collections.OrderedDict({"global": 1}), 1),
    (x.tuple_iterator_item(1), "___tuple_iterator_getitem(L['x'], 1)", iter((7, 8)), 8),
    (x.default(0), "L['x'].__defaults__[0]", function_with_state(9), 3),
    (x.default("shift"), "L['x'].__kwdefaults__['shift']", function_with_state(9), 4),
    (x.cell(0), "L['x'].__closure__[0].cell_contents", function_with_state(9), 9),
    (x.type(), "type(L['x'])", 1.0, float),
    (x.super(x.type()).attr("gain"), "super(type(L['x']), L['x']).gain", Child(), 1),
    (-x, "L['x'].__neg__()", 5, -5),
]


@pytest.mark.parametrize(("source", "name", "local", "value"), VALUES, ids=[it[1] for it in VALUES])
def test_name_value_and_guard(source, name, local, value):
    scope = {"x": local, "random_value_0": 0.25}
    names = {"g": "global", "weak": weakref.ref(KEPT)}
    assert source.name == name
    assert Source.parse(name) == source
    assert source.fetch(scope, names) == value
    guards = Guards(scope, names).value(source)
    assert all(guards.holds(scope) for _ in range(4))
    names.clear()
    assert not guards.holds({})
    assert guards.changes({})


def test_tensor_sources():
    torch = pytest.importorskip("torch")
    model = torch.nn.Module()
    model.layers = torch.nn.ModuleList([torch.nn.Linear(3, 2)])
    weight = Source.local("self").attr("layers")[0].parameter("weight")
    assert weight.size(1).name == "L['self'].layers[0].weight.size()[1]"
    assert weight.size(1).fetch({"self": model}) == 3
    assert Source.local("self").parameter("layers.0.bias").fetch({"self": model}) is model.layers[0].bias
    view = {"x": torch.zeros(4, 5)[1:, 2:]}
    assert [it.fetch(view) for it in (x.size(-1), x.stride(0), x.storage_offset())] == [3, 5, 7]


def test_global_state_sources():
    torch = pytest.importorskip("torch")
    guards = Guards({}).value(Source.generator_state()).value(Source.deterministic_algorithms())
    with torch.random.fork_rng([]):
        assert guards.holds({})
        torch.rand(1)
        assert [it.path for it in guards.changes({})] == ["generator_state_cpu"]
    torch.use_deterministic_algorithms(True)
    try:
        assert Source.deterministic_algorithms().fetch() is True
        assert not guards.holds({})
    finally:
        torch.use_deterministic_algorithms(False)
    assert guards.holds({})


def test_origins():
    assert [it.origin for it in (x[g], g[x], Source.weak_global("w"), Source.constant("c").attr("a"))] == [
        *(Origin.LOCAL, Origin.GLOBAL, Origin.GLOBAL, Origin.CONSTANT)
    ]
    assert Source.random_value(1).origin is Source.generator_state("cuda:0").origin is Origin.RANDOM_VALUE
    assert Source.shape_env().origin is Origin.SHAPE_ENV
    sharded = x.module(fsdp=True).attr("a")[0]
    marks = [(it.via_module, it.via_fsdp) for it in (x, x.parameter("w").size(0), sharded)]
    assert marks == [(False, False), (True, False), (True, True)]
    assert Source.parse(sharded.name) == x.attr("a")[0] != sharded


def test_sources_are_immutable_values():
    assert len({x[1], x[1], x[1.0], x[True], x[1:2], x[1:2]}) == 4
    assert x[LOCAL_CLASSES[0]] != x[LOCAL_CLASSES[1]]
    assert pickle.loads(pickle.dumps(x[Color.RED][g])) == x[Color.RED][g] == copy.deepcopy(x[Color.RED][g])
    with pytest.raises(AttributeError):
        x.name = "y"
    with pytest.raises(TypeError):
        list(x)


def test_a_missing_value_names_the_step():
    with pytest.raises(LookupError, match=r"L\['x'\]\.a has no value"):
        x.attr("a").attr("b").fetch({"x": 1})
    with pytest.raises(LookupError, match="shape environment"):
        Source.shape_env().fetch()
    target = Child()
    names = {"w": weakref.ref(target)}
    del target
    gc.collect()
    assert Source.weak_global("w").fetch({}, names) is None


@pytest.mark.parametrize(
    "make",
    [
        *(lambda: x[[1]], lambda: x[object()], lambda: x[float("nan")], lambda: x.attr(1), Source),
        *(lambda: Source.local(1), lambda: Source.constant("L"), lambda: Source.random_value(-1)),
        *(lambda: x.size("0"), lambda: x.super(int), lambda: Source.shape_env().attr("a")),
        *(lambda: Source.generator_state("CUDA 0"), lambda: x.parameter("a..b"), lambda: x.fetch([])),
    ],
)
def test_bad_arguments_are_refused(make):
    with pytest.raises((TypeError, ValueError)):
        make()


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("L['x'", 2),
        ("L[1]", 3),
        ("L['x'].", 8),
        ("L['x'] + 1", 8),
        ("L['é'].foo(1)", 11),
        ("L['x'].size()['a']", 15),
        ("L['x'][[1]]", 8),
        ("L['x'][__load_module('antigravity').fly]", 8),
        ("__import__('os').getcwd()", 24),
        ("L['x']\n", 7),
        ("5", 1),
    ],
)
def test_a_bad_name_gets_its_column(name, column):
    with pytest.raises(SyntaxError, match=f"column {column}") as caught:
        Source.parse(name)
    assert caught.value.offset == column
    assert "antigravity" not in sys.modules


@pytest.mark.parametrize("name", ["type(" * 5000, "L['x']" + ".a" * 50000, "-" * 50000 + "x"], ids=len)
def test_a_very_deep_name_is_an_error(name):
    with pytest.raises(SyntaxError):
        Source.parse(name)


numbers = st.floats(allow_nan=False)
atoms = st.one_of(
    *(st.none(), st.booleans(), st.integers(), numbers, st.text(max_size=5), st.binary(max_size=3)),
    st.builds(complex, numbers, numbers),
    st.sampled_from([..., Color.BLUE, Mode(0), Mode(3), int, type(None), Child, *LOCAL_CLASSES]),
)
keys = st.recursive(
    atoms, lambda it: st.lists(it, max_size=3).map(tuple) | st.builds(slice, it, it, it), max_leaves=4
)
names = st.text(max_size=4) | st.sampled_from(["size", "stride", "storage_offset", "__neg__", "if", "ﬁ", "L"])
small = st.integers(0, 9)
roots = st.one_of(
    *(names.map(it) for it in (Source.local, Source.global_, Source.weak_global)),
    st.sampled_from(["c", "type", "super", "slice", "getattr", "float"]).map(Source.constant),
    small.map(Source.random_value),
    st.sampled_from([*map(Source.generator_state, ("cpu", "cuda:1")), Source.deterministic_algorithms()]),
)


def longer(inner):
    steps = {
        Source.attr: [names],
        Source.__getitem__: [keys | inner],
        Source.ordered_item: [keys | inner],
        Source.tuple_iterator_item: [small],
        Source.default: [small | names],
        Source.cell: [small],
        Source.super: [inner],
        Source.size: [st.integers(-3, 3)],
        Source.stride: [small],
        Source.type: [],
        Source.__neg__: [],
        Source.storage_offset: [],
    }
    return st.one_of(st.builds(step, inner, *arguments) for step, arguments in steps.items())


sources = st.recursive(roots, longer, max_leaves=6)
fuzz = settings(max_examples=400, deadline=None, database=None, suppress_health_check=list(HealthCheck))


@fuzz
@given(sources)
def test_each_name_parses_back(source):
    assert Source.parse(source.name) == source


def parses_or_fails_cleanly(text):
    try:
        source = Source.parse(text)
    except SyntaxError as error:
        assert 1 <= error.offset <= len(text) + 1
        assert error.text == text
    else:
        assert Source.parse(source.name) == source


TOKENS = [
    *"LG[]().,:-'\"\\# x1é\0",
    *("'x'", "L['x']", "G['g']", ".size()", "type(", "super(", "getattr(", "slice(", "float('nan')", "None"),
    *(
        "__load_module('enum')",
        ".Enum",
        "___class(",
        "___odict_getitem(",
        "1e999",
        "*",
        "=",
        "f'{",
        "0x",
        "1j",
    ),
]


@fuzz
@given(st.text() | st.lists(st.sampled_from(TOKENS), max_size=12).map("".join))
def test_any_text_parses_or_fails_cleanly(text):
    parses_or_fails_cleanly(text)


@fuzz
@given(sources, st.integers(0, 200), st.integers(0, 3), st.sampled_from(["", *TOKENS]))
def test_a_damaged_name_parses_or_fails_cleanly(source, start, count, token):
    start %= len(source.name)
    parses_or_fails_cleanly(source.name[:start] + token + source.name[start + count :])
