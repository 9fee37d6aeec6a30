"""`tripguard.pin`"""

import collections
import copy
import datetime
import functools
import gc
import logging
import threading
import types
import weakref

import pytest

from tripguard import Difference, _core, pin


class Node:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Slotted:
    __slots__ = ("__weakref__", "set", "unset")

    def __init__(self):
        self.set = 1


def warm(value, **options):
    pinned = pin(value, **options)
    assert all(pinned.holds() for _ in range(4))
    assert pinned.changes() == []
    return pinned


def paths(pinned):
    assert not pinned.holds()
    return sorted(change.path for change in pinned.changes())


def test_each_change_has_its_path_and_values():
    first, second = Node(), Node()
    root = Node(gain=2, gone=1, child=Node(sizes=[1, 2], table={"a": 1}), helper=first)
    pinned = warm(root)
    root.gain, root.added, root.helper = 2.0, "new", second
    root.child.sizes[1] = 5
    root.child.table["b"] = 2
    del root.gone
    assert set(pinned.changes()) == {
        Difference("gain", 2, 2.0),
        Difference("gone", 1, "absent"),
        Difference("added", "absent", "new"),
        Difference("helper", first, second),
        Difference("child.sizes[1]", 2, 5),
        Difference("child.table['b']", "absent", 2),
    }


def test_a_pin_holds_again_once_a_change_is_undone():
    root = Node(gain=1000.5, sizes=[1, 2])
    pinned = warm(root)
    root.gain = 3
    assert paths(pinned) == ["gain"]
    root.gain, root.sizes = float("1000.5"), [1, 2]
    assert pinned.holds()


@pytest.mark.parametrize(
    ("make", "mutate", "path"),
    [
        (Slotted, lambda it: setattr(it, "set", 2), "x.set"),
        (Slotted, lambda it: setattr(it, "unset", 2), "x.unset"),
        (Slotted, lambda it: delattr(it, "set"), "x.set"),
        (lambda: [Node()], lambda it: it.append(1), "x[1]"),
        (lambda: [Node(), Node()], list.pop, "x[1]"),
        (lambda: {"a": [], "b": []}, lambda it: it.update(a=it.pop("a")), "x.keys()"),
        (lambda: {"a": 1, "b": 2}, lambda it: it.pop("a"), "x['a']"),
        (lambda: {int: [1]}, lambda it: it.update({str: 1}), "x.__len__()"),
        (lambda: collections.OrderedDict.fromkeys([int, str]), lambda it: it.move_to_end(int), "x.keys()"),
        (lambda: {1, 2}, lambda it: it.symmetric_difference_update({1, 3}), "x"),
        (lambda: {Node(a=1)}, lambda it: setattr(next(iter(it)), "a", 2), "x[0].a"),
        (lambda: functools.partial(print, end=""), lambda it: it.keywords.clear(), "x.keywords['end']"),
        (lambda: types.SimpleNamespace(a=1), lambda it: setattr(it, "a", 2), "x.a"),
        (lambda: {"a": []}.values(), lambda it: next(iter(it)).append(1), "x[0]['a'][0]"),
        (lambda: bytearray(b"a"), bytearray.clear, "x.data"),
        (lambda: type("Made", (), {})(), lambda it: setattr(type(it), "a", 1), "x.__class__.a"),
        (Node, lambda it: setattr(it, "__class__", type("Other", (), {})), "x.__class__"),
    ],
)
def test_a_change_inside(make, mutate, path):
    root = Node(x=make())
    pinned = warm(root)
    mutate(root.x)
    assert path in paths(pinned)


def test_cycles_and_sharing():
    shared = [1]
    root = Node(first=shared, second=shared, loop=[])
    root.loop += [root, root.loop]
    pinned = warm(root)
    root.first = [1]
    assert paths(pinned) == ["first"]
    root.first = shared
    assert pinned.holds()
    shared.append(2)
    assert paths(pinned) == ["first[1]"]


@pytest.mark.parametrize("link", [lambda it: Node(next=it), lambda it: [it]], ids=["objects", "lists"])
def test_a_chain_deeper_than_any_stack(link):
    root = end = Node(value=1)
    for _ in range(2500):
        root = link(root)
    pinned = warm(root)
    end.value = 2
    assert not pinned.holds()
    assert [(it.path[-6:], it.old, it.new) for it in pinned.changes()] == [(".value", 1, 2)]


def test_a_pin_keeps_nothing_alive():
    class Local(Node):
        def method(self):
            return Local, root

    def helper():
        return child

    child, key = Node(), Node()
    root = Local(child=child, table={key: {child}}, helper=helper, bound=Local().method)
    references = [weakref.ref(it) for it in (root, child, key, helper, Local)]
    pinned = warm(root)
    root = child = key = helper = Local = None
    gc.collect()
    assert [it() for it in references] == [None] * 5
    assert paths(pinned) == [""]
    assert "freed" in str(pinned.changes()[0])


def test_a_pin_that_its_object_owns_is_collected():
    gc.collect()
    before = _core.counters()
    root = Node(sizes=list(range(20)), children=[Node(a=i) for i in range(20)])
    root.pin = warm(root, ignore=["pin"])
    root.cycle = root
    reference = weakref.ref(root.pin)
    del root
    gc.collect()
    assert reference() is None
    assert all(_core.counters()[it] == before[it] for it in ("alive", "watched_dicts"))


@pytest.mark.parametrize(
    "make", [Node, object, threading.Lock, lambda: datetime.date(2020, 1, 1), lambda: lambda: 1]
)
def test_a_newcomer_at_a_freed_address_is_a_change(make):
    root = Node(x=make())
    pinned = warm(root)
    address, root.x = id(root.x), None
    newcomers = [make() for _ in range(200)]
    root.x = next((it for it in newcomers if id(it) == address), newcomers[0])
    assert paths(pinned) == ["x"]


def test_roots_of_any_kind():
    class Model:
        def run(self): ...

    model, items = Model(), [Node(a=1)]
    pins = [warm(model.run), warm((model, 1)), warm({"m": model}), warm(items), warm(5), warm(None)]
    model.gain, items[0].a = 1, 2
    assert [it.holds() for it in pins] == [False] * 4 + [True] * 2


def test_ignored_names_and_the_process_are_left_out():
    root = Node(child=Node(calls=0), log=logging.getLogger("tests.pin"), lock=threading.Lock())
    pinned = warm(root, ignore=["calls", "last"])
    root.child.calls, root.last = 1, 2
    root.log.debug("this fills a cache")
    copy.copy(root.child)
    assert pinned.holds()
    with pytest.raises(ValueError, match="dotted"):
        pin(root, ignore=["child.calls"])


def test_an_array_is_pinned_with_its_contents_and_can_still_be_resized():
    root = Node(x=pytest.importorskip("numpy").zeros(4))
    pinned = warm(root)
    root.x[1] = 1
    assert paths(pinned) == ["x.data"]
    array = root.x
    del root.x  # on Python 3.14, NumPy takes an attribute for a second owner
    array.resize(8)
    root.x = array
    assert "x.shape" in paths(pinned)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def model(torch):
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 4))


def test_using_a_model_is_no_change(torch, model):
    pinned = warm(model)
    with torch.no_grad():
        model(torch.randn(3, 4))
        model[0].weight.mul_(2)
    model.load_state_dict(copy.deepcopy(model).state_dict())
    model[0].register_forward_hook(print).remove()
    model[0].weight.register_hook(print).remove()
    for context in (torch.inference_mode(), torch.autocast("cpu"), torch.device("meta")):
        with context:
            assert pinned.holds()


def test_changes_to_a_model_are_named_as_pytorch_names_them(torch, model):
    pinned, memory = warm(model), model[0].weight.data
    model[0].weight.data = memory.clone()
    model[0].bias.requires_grad_(False)
    model[1].eval()
    model[1].register_buffer("extra", None)
    handle = model[2].register_forward_hook(print)
    model[2].weight = model[0].weight
    assert paths(pinned) == [
        *("0.bias.requires_grad", "0.weight.data_ptr()", "1.extra", "1.training"),
        *(f"2._forward_hooks[{handle.id}]", "2.weight"),
    ]
    assert (
        Difference("0.weight.data_ptr()", memory.data_ptr(), model[0].weight.data_ptr()) in pinned.changes()
    )


def test_an_ignored_submodule_may_change_but_not_go(torch, model):
    pinned = warm(model, ignore=["2"])
    model[2] = torch.nn.ReLU()
    assert pinned.holds()
    delattr(model, "2")
    assert paths(pinned) == [""]


def test_gradients_can_be_ignored(torch, model):
    strict, lenient = warm(model), warm(model, ignore=["grad"])
    model(torch.randn(3, 4)).sum().backward()
    assert "0.weight.grad" in paths(strict)
    assert lenient.holds()


def test_no_tensor_is_held_or_weakly_referenced(torch, model):
    pinned = warm(model)
    assert not any(weakref.getweakrefcount(it) for it in (*model.parameters(), *model.buffers()))
    torch.utils.swap_tensors(model[0].bias, torch.nn.Parameter(torch.zeros(4)))
    assert paths(pinned) == ["0.bias.data_ptr()"]
    reference = weakref.ref(model[0].weight)
    model[0].weight = None
    assert reference() is None


@pytest.mark.filterwarnings("ignore")
def test_unusual_tensors(torch):
    base = torch.zeros(4)
    root = Node(
        coo=torch.eye(2).to_sparse(),
        csr=torch.eye(2).to_sparse_csr(),
        nested=torch.nested.nested_tensor([torch.zeros(1), torch.zeros(2)]),
        jagged=torch.nested.nested_tensor([torch.zeros(1), torch.zeros(2)], layout=torch.jagged),
        meta=torch.zeros(2, device="meta"),
        lazy=torch.nn.LazyLinear(2),
        deep=torch.zeros([2] * 7),
        empty=torch.zeros(0),
        view=base[1:],
        result=torch.ones(2, requires_grad=True) * 2,
        generator=torch.Generator(),
    )
    pinned = warm(root)
    root.deep.transpose_(0, 6)
    root.coo.data = torch.eye(2).to_sparse()
    root.generator.manual_seed(5)
    base.requires_grad_()
    assert {path.partition(".")[0] for path in paths(pinned)} == {"deep", "coo", "generator", "view"}


def test_a_language_model_is_checked_by_one_scan(torch):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "head_dim": 4}
    config = transformers.Qwen3Config(
        **sizes, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1
    )
    model = transformers.Qwen3ForCausalLM(config).eval()
    pinned = warm(model)
    for _ in range(8):
        model(input_ids=torch.ones(1, 3, dtype=torch.long))
        assert pinned.holds()
    before = _core.counters()
    assert pinned.holds()
    after = _core.counters()
    assert [after[it] - before[it] for it in ("fast_checks", "scans", "armings")] == [1, 1, 0]


def test_a_long_chain_keeps_short_paths_and_names_a_change_in_full():
    root = last = Node(value=0)
    for _ in range(1000):
        last.next = last = Node(value=0)
    pinned = warm(root)
    assert max(len(note.path) for built in pinned._trees for note in built.guard_notes) < 200
    last.value = 1
    assert paths(pinned) == ["next." * 1000 + "value"]
