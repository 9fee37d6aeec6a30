"""Each guard: what it passes, what it fails once it is witnessed, and how it explains that."""

import collections
import contextlib
import dataclasses
import decimal
import gc
import math
import types

import pytest

from tripguard import Difference, Guards, Source, _core

WARM = 4


def warm(guards, scope):
    assert all(guards.holds(scope) for _ in range(WARM))
    assert guards.changes(scope) == []
    return guards


def fails(guards, scope):
    assert not guards.holds(scope)
    changes = guards.changes(scope)
    assert changes
    return [str(change) for change in changes]


class Holder:
    """Enough attributes for a witness, so that the guard on `x` is part of one."""

    def __init__(self, x):
        vars(self).update({f"n{i}": i for i in range(8)}, x=x)


def witnessed(value, method, *arguments):
    scope = {"h": Holder(value)}
    guards = getattr(Guards(scope), method)("h.x", *arguments)
    for i in range(8):
        guards.value(f"h.n{i}")
    before = _core.counters()["armings"]
    warm(guards, scope)
    assert _core.counters()["armings"] > before
    return guards, scope


@dataclasses.dataclass
class Config:
    gain: object


class Hostile:
    def __bool__(self):
        raise SystemExit

    __len__ = __bool__


class Counting(dict):
    def __len__(self):
        return 1


def ordered(*keys):
    return collections.OrderedDict.fromkeys(keys)


@pytest.mark.parametrize(
    ("method", "example", "same", "other"),
    [
        ("type", 1, 2, True),
        ("value", 1, 1, 1.0),
        ("value", 0.0, 0.0, -0.0),
        ("value", math.nan, float("nan"), 1.0),
        ("value", [1, (2, [3])], [1, (2, [3])], [1, (2, [3.0])]),
        ("value", {"a": 1, "b": 2}, {"a": 1, "b": 2}, {"b": 2, "a": 1}),
        ("value", {1: "a"}, {1: "a"}, {True: "a"}),
        ("value", {int: 1}, {int: 1}, {str: 1}),
        ("value", {1, 2}, {2, 1}, {1.0, 2}),
        ("value", Config(1), Config(1), Config(True)),
        ("value", types.SimpleNamespace(a=1), types.SimpleNamespace(a=1), types.SimpleNamespace(a=1, b=2)),
        ("value", collections.deque([1]), collections.deque([1]), collections.deque([1, 1])),
        ("value", decimal.Decimal("1.0"), decimal.Decimal("1.0"), decimal.Decimal("1.00")),
        ("value", len, len, abs),
        ("length", [1], [2], [1, 2]),
        ("length", {1: 1}, {2: 2}, Counting({1: 1, 2: 2})),
        ("length", "ab", "cd", 5),
        ("keys", ordered("a", "b"), ordered("a", "b"), ordered("b", "a")),
        ("keys", {int: 1}, {int: 2}, {int: 1, 2: 2}),
        ("keys", types.MappingProxyType({1: 1}), {1: 2}, {2: 1}),
        ("empty", {}, collections.OrderedDict(), Hostile()),
        ("empty", [], collections.deque(), None),
        ("empty", set(), "", Counting()),
        ("empty", (), b"", 0),
    ],
)
def test_a_guard_passes_its_like_and_fails_another(method, example, same, other):
    guards, scope = witnessed(example, method)
    scope["h"].x = same
    warm(guards, scope)
    scope["h"].x = other
    assert not guards.holds(scope)
    assert guards.changes(scope)


@pytest.mark.parametrize(
    ("example", "guard", "mutate"),
    [
        ([1, 2], ["value"], lambda it: it.__setitem__(0, 3)),
        ({"a": [1]}, ["value"], lambda it: it["a"].append(1)),
        ({"a", "b"}, ["value"], lambda it: it.symmetric_difference_update({"a", "c"})),
        (ordered(int, str), ["value"], lambda it: it.move_to_end(int)),
        (ordered("a", "b"), ["keys"], lambda it: it.move_to_end("a")),
        ({"a": 1, "b": 2}, ["keys"], lambda it: it.update(a=it.pop("a"))),
        ([], ["length"], lambda it: it.append(1)),
        ({}, ["empty"], lambda it: it.update(a=1)),
        ([], ["empty"], lambda it: it.append(1)),
        (set(), ["empty"], lambda it: it.add(1)),
        (collections.deque(), ["empty"], lambda it: it.append(1)),
        (type("Plain", (dict,), {})(), ["empty"], lambda it: setattr(type(it), "__len__", lambda _: 1)),
        ({}, ["contains", "a"], lambda it: it.update(a=1)),
        ({"a"}, ["contains", "a"], set.clear),
        ([int], ["contains", int], list.clear),
        ([0], ["contains", Source.parse("L['h'].n1")], lambda it: it.append(1)),
        (Config(1), ["has_attr", "bias"], lambda it: setattr(it, "bias", None)),
        (Config(1), ["has_attr", "gain"], lambda it: delattr(it, "gain")),
    ],
)
def test_a_witness_sees_a_change_in_place(example, guard, mutate):
    guards, scope = witnessed(example, *guard)
    mutate(example)
    fails(guards, scope)


def test_explanations():
    scope = {"x": [1, 2], "cfg": Config(2), "table": {"a": 1}}
    guards = Guards(scope).value("x").value("cfg.gain").keys("table").type("cfg")
    assert set(guards.changes({"x": [1, 3], "cfg": Config(2.0), "table": {"b": 1}})) == {
        Difference("L['x'][1]", 2, 3),
        Difference("L['cfg'].gain", 2, 2.0),
        Difference("L['table'].keys()", ("a",), ("b",)),
    }
    assert fails(guards, {**scope, "cfg": 1})[0].startswith("type(L['cfg']): <class")
    assert fails(Guards(scope).value("cfg.gain"), {"cfg": 1}) == ["L['cfg'].gain: 2 -> <absent>"]


def test_identity_ends_with_its_object():
    scope = {"x": Config(1)}
    guards = warm(Guards({"box": scope}).identity("box['x']"), {"box": scope})
    assert not guards.holds({"box": {"x": Config(1)}})
    address = id(scope.pop("x"))
    newcomers = [Config(1) for _ in range(100)]
    scope["x"] = next((it for it in newcomers if id(it) == address), newcomers[0])
    assert "freed" in " ".join(fails(guards, {"box": scope})) or id(scope["x"]) != address


def test_a_type_guard_ends_with_its_class():
    box = [type("Temporary", (), {})()]
    guards = warm(Guards({"box": box}).type("box[0]"), {"box": box})
    box.clear()
    gc.collect()
    assert not any(guards.holds({"box": [type("Temporary", (), {})()]}) for _ in range(50))


def test_the_identity_of_a_bound_method_is_that_of_its_parts():
    class Model:
        def run(self): ...

    scope = {"m": Model()}
    guards = warm(Guards(scope).identity("m.run"), scope)
    assert not guards.holds({"m": Model()})
    Model.run = lambda self: None
    fails(guards, scope)


def test_aliasing():
    a, b, c = [], [], []
    same = warm(Guards({"x": a, "y": a}).same("x", "y"), {"x": b, "y": b})
    assert fails(same, {"x": a, "y": b}) == ["same(L['x'], L['y']): True -> False"]
    scope = {"x": a, "y": b, "z": c}
    fails(warm(Guards(scope).distinct("x", "y", "z"), scope), {**scope, "z": a})


def test_predicates():
    def divides(a, b):
        return b % a == 0

    guards = warm(Guards({"a": 2, "b": 4}).predicate(divides, "a", "b"), {"a": 3, "b": 9})
    assert fails(guards, {"a": 0, "b": 4}) == ["divides(L['a'], L['b']): True -> False"]
    errors = []

    def interrupted():
        if errors:
            raise errors.pop()
        return True

    guards = warm(Guards({}).predicate(interrupted), {})
    errors.append(KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        guards.holds({})


def test_globals_are_read_on_each_check():
    names = {"gain": 2}
    guards = warm(Guards({}, names).value(Source.global_("gain")), {})
    names["gain"] = 3
    assert fails(guards, {}) == ["G['gain']: 2 -> 3"]


def test_a_guard_can_be_added_after_a_check():
    guards = warm(Guards({"x": 1}).type("x"), {"x": 2})
    fails(guards.value("x"), {"x": 2})


@pytest.mark.parametrize(
    ("add", "error"),
    [
        (lambda it: it.value("nothing"), LookupError),
        (lambda it: it.value("x +"), SyntaxError),
        (lambda it: it.value(5), TypeError),
        (lambda it: it.value("cycle"), ValueError),
        (lambda it: it.empty("x"), ValueError),
        (lambda it: it.length("n"), TypeError),
        (lambda it: it.keys("x"), TypeError),
        (lambda it: it.contains("n", 1), TypeError),
        (lambda it: it.tensor("x"), TypeError),
        (lambda it: it.data_ptr("x"), TypeError),
        (lambda it: it.hooks("x"), TypeError),
        (lambda it: it.same("x", "n"), ValueError),
        (lambda it: it.same("x"), TypeError),
        (lambda it: it.distinct("x", "x"), ValueError),
        (lambda it: it.identity("x[:]"), ValueError),
        (lambda it: it.predicate(lambda n: n > 5, "n"), ValueError),
        (lambda it: it.holds([]), TypeError),
    ],
)
def test_bad_guards_are_refused(add, error):
    cycle = []
    cycle.append(cycle)
    with pytest.raises(error):
        add(Guards({"x": [1], "n": 1, "cycle": cycle}))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_tensor_metadata(torch):
    guards, scope = witnessed(torch.zeros(3, 3), "tensor")
    holder = scope["h"]
    others = {
        "dtype": torch.zeros(3, 3).double(),
        "shape": torch.zeros(2, 3),
        "stride()": torch.zeros(3, 3).t(),
        "requires_grad": torch.zeros(3, 3, requires_grad=True),
        "device": torch.zeros(3, 3, device="meta"),
        "dispatch_keys": torch._neg_view(torch.zeros(3, 3)),
    }
    for field, other in others.items():
        holder.x = torch.ones(3, 3)
        warm(guards, scope)
        holder.x = other
        assert fails(guards, scope)[0].startswith(f"L['h'].x.{field}: ")
    holder.x = torch.ones(3, 3)
    with torch.inference_mode(), torch.autocast("cpu"):
        warm(guards, scope)
    holder.x.t_()
    fails(guards, scope)
    for holder.x in (torch.nn.Parameter(torch.zeros(3, 3), False), torch.zeros(3, 3).to_sparse(), None):
        fails(guards, scope)


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_dynamic_dimensions_keep_their_layout(library):
    zeros = pytest.importorskip(library).zeros
    guards = Guards({"x": zeros((2, 3, 4))}).tensor("x", dynamic=[0, -2])
    for sizes in [(2, 3, 4), (7, 5, 4), (1, 1, 4)]:
        warm(guards, {"x": zeros(sizes)})
    for other in (zeros((2, 3, 5)), zeros((2, 4)), zeros((3, 2, 4)).swapaxes(0, 1), zeros((2, 6, 4))[:, :3]):
        fails(guards, {"x": other})
    with pytest.raises(ValueError, match="no dimension 3"):
        guards.tensor("x", dynamic=[3])


def test_a_data_pointer_is_not_identity(torch):
    weight = torch.nn.Parameter(torch.zeros(4, 4))
    memory = weight.data
    by_pointer, scope = witnessed(weight, "data_ptr")
    by_identity = warm(Guards(scope).identity("h.x"), scope)
    for scope["h"].x in (memory, memory.view(torch.int32), memory[0]):
        warm(by_pointer, scope)
        assert not by_identity.holds(scope)
    for scope["h"].x in (memory[1], memory[:0], memory.to_sparse(), [1]):
        fails(by_pointer, scope)
    scope["h"].x = weight
    warm(by_pointer, scope)
    weight.data = torch.zeros(4, 4)
    assert fails(by_pointer, scope) == [f"L['h'].x.data_ptr(): {memory.data_ptr()} -> {weight.data_ptr()}"]
    assert by_identity.holds(scope)


def test_a_data_pointer_sees_its_storage_move(torch):
    tensor = torch.zeros(8)[2:]
    guards, scope = witnessed(tensor, "data_ptr")
    tensor.untyped_storage().resize_(1 << 20)
    fails(guards, scope)


def test_the_data_pointer_of_an_array():
    array = pytest.importorskip("numpy").zeros(4)
    guards = warm(Guards({"x": array}).data_ptr("x"), {"x": array[:2]})
    fails(guards, {"x": array[1:]})


def test_a_tensor_in_place_of_a_hooks_dict_fails_quietly(torch):
    guards, scope = witnessed({}, "empty")
    for scope["h"].x in (torch.zeros(2), torch.zeros(0), torch.zeros(())):
        fails(guards, scope)


def test_distinct_storage(torch):
    base = torch.zeros(4)
    scope = {"a": base, "b": torch.zeros(4)}
    fails(warm(Guards(scope).distinct("a", "b", storage=True), scope), {"a": base, "b": base[1:]})


@pytest.mark.parametrize("kind", ["forward", "forward_pre", "full_backward", "full_backward_pre"])
def test_hooks(torch, kind):
    model = torch.nn.Sequential(torch.nn.Sequential(torch.nn.ReLU()))
    scope = {"m": model}
    first = model.register_forward_hook(print)
    own, deep = (warm(Guards(scope).hooks("m", recurse=it), scope) for it in (False, True))
    with getattr(model, f"register_{kind}_hook")(print):
        fails(own, scope)
    with getattr(model[0][0], f"register_{kind}_hook")(print):
        assert own.holds(scope)
        fails(deep, scope)
    everywhere = torch.nn.modules.module
    before = everywhere._global_is_full_backward_hook
    with getattr(everywhere, f"register_module_{kind}_hook")(print):
        assert "_global_" in fails(own, scope)[0]
    everywhere._global_is_full_backward_hook = before
    warm(deep, scope)
    model._forward_hooks[first.id] = repr
    fails(own, scope)


def test_thread_state(torch):
    from torch.utils._python_dispatch import TorchDispatchMode

    guards = warm(Guards({}).thread_state(), {})
    contexts = {
        "grad_mode": torch.no_grad,
        "inference_mode": torch.inference_mode,
        "autocast": lambda: torch.autocast("cpu"),
        "default_device": lambda: torch.device("meta"),
        "function_modes": torch.overrides.BaseTorchFunctionMode,
        "dispatch_modes": TorchDispatchMode,
    }
    for name, context in contexts.items():
        with context():
            assert f"thread_state.{name}" in " ".join(fails(guards, {}))
            inside = warm(Guards({}).thread_state(), {})
        fails(inside, {})
        warm(guards, {})
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.device("meta"))
        on_meta = Guards({}).thread_state()
    with torch.device("cpu"):
        fails(on_meta, {})
