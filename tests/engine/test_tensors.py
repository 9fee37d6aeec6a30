"""Steps and guards on tensors, read in place and through the public API."""

import gc
import random
import shutil
import subprocess
import sys
import sysconfig
import weakref
from pathlib import Path

import pytest

from tripguard._engine import steps
from tripguard._engine.builder import TreeBuilder

torch = pytest.importorskip("torch")

from tripguard import _core
from tripguard._core import Guard, Step
from tripguard._torch import layout

from .support import LONG_STEPS, Box, Counting, Subject, assert_noticed_when_blind
from .tensor_trials import TENSOR_CHANGES, Subclass, TensorTrial, guard_for
from .trials import run_machine, run_steps

LAYOUT = layout.connect().layout


@pytest.fixture(params=["in place", "public API"])
def either_way(request):
    if request.param == "public API":
        _core.set_tensor_layout(None)
    yield
    assert layout._prove(LAYOUT)


def test_tensor_state_machine():
    run_machine(TensorTrial, examples=max(8, LONG_STEPS // 20_000))


@pytest.mark.parametrize("portable", [False, True])
def test_seeded_tensor_run(portable):
    _core.set_portable(portable)
    counted = Counting()
    tally = run_steps(TensorTrial, max(3000, LONG_STEPS // 20))
    print(f"\n{tally['steps']} steps with tensors")
    assert counted.invalidations["tensor"] > 100
    assert {name for name in TENSOR_CHANGES if not tally[name]} == {"thread_state"}


def test_the_run_fails_when_witnesses_are_blind_to_tensors():
    assert_noticed_when_blind("tensor", "tensor_trials", "TensorTrial")


@pytest.mark.parametrize("shape", [(3, 4), (3, 1, 2, 1, 2), (3, 1, 2, 1, 2, 1, 2)])
def test_tensor_steps(either_way, shape):
    base = torch.zeros(shape)
    view = base[1:].transpose(0, -1)
    for index in range(-view.dim(), view.dim()):
        assert Step("size", index)(view) == view.size(index)
        assert Step("stride", index)(view) == view.stride(index)
    for index in (-view.dim() - 1, view.dim()):
        with pytest.raises(LookupError):
            Step("size", index)(view)
    assert Step("storage_offset")(view) == view.storage_offset()
    assert Step("storage")(view) == Step("storage")(base) != Step("storage")(base.clone())
    assert Step("grad")(base) is None
    base.requires_grad_().sum().backward()  # C++ makes this gradient, so it has no Python object yet
    assert Step("grad")(base) is base.grad


OTHER_TENSORS = {
    "size": lambda: torch.zeros(3, 3),
    "rank": lambda: torch.zeros(2, 3, 1),
    "stride": lambda: torch.zeros(3, 2).t(),
    "dtype": lambda: torch.zeros(2, 3, dtype=torch.int32),
    "device": lambda: torch.zeros(2, 3, device="meta"),
    "layout": lambda: torch.zeros(2, 3).to_sparse(),
    "requires_grad": lambda: torch.zeros(2, 3, requires_grad=True),
    "grad_fn": lambda: torch.zeros(2, 3, requires_grad=True) + 1,
    "keys": lambda: torch._neg_view(torch.zeros(2, 3)),
    "inference": torch.inference_mode()(lambda: torch.zeros(2, 3)),
    "class": lambda: torch.zeros(2, 3).as_subclass(Subclass),
}


@pytest.mark.parametrize("difference", OTHER_TENSORS)
def test_the_tensor_guard_tells_apart(either_way, difference):
    usual, other = torch.ones(2, 3), OTHER_TENSORS[difference]()
    assert guard_for(other)(other)
    assert not guard_for(other)(usual)
    subject, box = Subject(), Box(torch.zeros(2, 3))
    subject.value.guards[guard_for(usual)] = None
    subject.arm(box)
    box.value = other
    assert not subject.check(box)


def test_a_size_of_none_may_be_anything(either_way):
    guard = guard_for(torch.zeros(2, 3), [None, 3], [3, 1])
    assert [guard(torch.zeros(shape)) for shape in ((5, 3), (2, 4), (3,))] == [True, False, False]
    assert not guard([0])


def test_a_view_follows_its_base(either_way):
    base = torch.zeros(2, 3)
    subject, box = Subject(), Box(base[0])
    subject.value.guards[guard_for(box.value)] = None
    subject.arm(box)
    base.requires_grad_()
    assert not subject.check(box)


def test_the_threads_dispatch_keys_count_and_invalidate_nothing():
    subject, box = Subject(), Box(torch.zeros(2))
    subject.value.guards[guard_for(box.value)] = None
    keys = torch._C._dispatch_keys(box.value)
    on_keys = Guard("dispatch_keys", _core.effective_keys(keys.raw_repr()))
    subject.arm(box)
    counted = Counting()
    with torch.inference_mode():
        assert not subject.check(box)
        assert not on_keys(keys)
    assert subject.check(box)
    assert on_keys(keys)
    assert (counted.invalidations, counted.armings) == ({}, 0)


def test_function_modes():
    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, arguments=(), keywords=None):
            return function(*arguments, **keywords or {})

    idle, in_mode = (Guard("function_modes", torch._C._get_function_stack_at, it) for it in ((), (id(Mode),)))
    assert (idle(None), in_mode(None)) == (True, False)
    with Mode():
        assert (idle(None), in_mode(None)) == (False, True)
    with torch.device("cpu"):
        assert (idle(None), in_mode(None)) == (False, False)


def test_a_witnessed_tensor_has_no_weak_reference_and_is_not_kept_alive():
    subject, box = Subject(), Box(torch.nn.Parameter(torch.zeros(2)))
    subject.value.guards[guard_for(box.value)] = None
    subject.outputs = [subject.value]
    subject.arm(box)
    assert weakref.getweakrefcount(box.value) == 0
    reference, box.value = weakref.ref(box.value), None
    gc.collect()
    assert reference() is None


_OFFSETS = {
    "impl": "offsetof(THPVariable, cdata)",
    "storage": "offsetof(TensorImpl, storage_)",
    "autograd": "offsetof(TensorImpl, autograd_meta_)",
    "python_object": "offsetof(TensorImpl, pyobj_slot_) + offsetof(impl::PyObjectSlot, pyobj_)",
    "rank": "offsetof(TensorImpl, sizes_and_strides_) + offsetof(impl::SizesAndStrides, size_)",
    "storage_offset": "offsetof(TensorImpl, storage_offset_)",
    "traits": "offsetof(TensorImpl, data_type_)",
    "keys": "offsetof(TensorImpl, key_set_)",
    "grad": "offsetof(AutogradMeta, grad_)",
    "grad_fn": "offsetof(AutogradMeta, grad_fn_)",
    "autograd_flags": "offsetof(AutogradMeta, requires_grad_)",
    "data": "offsetof(StorageImpl, data_ptr_)",
}
# What the engine assumes of the fields beside those.
_NEIGHBOURS = [
    ("offsetof(TensorImpl, device_opt_)", LAYOUT["traits"] + 2),
    ("offsetof(TensorImpl, numel_)", LAYOUT["storage_offset"] + 8),
    ("offsetof(AutogradMeta, is_view_)", LAYOUT["autograd_flags"] + 2),
    ("offsetof(impl::SizesAndStrides, inlineStorage_)", 8),
    ("C10_SIZES_AND_STRIDES_MAX_INLINE_SIZE", 5),
]


def test_the_layout_is_that_of_the_installed_headers(tmp_path):
    header, compiler = "torch/csrc/autograd/python_variable.h", shutil.which("c++")
    places = (Path(torch.__file__).parent / "include", Path(sys.prefix) / "include")  # pip's and conda's
    include = next((it for it in places if (it / header).is_file()), None)
    if compiler is None or include is None:
        pytest.skip("needs a C++ compiler and PyTorch's headers")
    # Bit fields have no offset: the proof at start-up covers those flags.
    assert _OFFSETS.keys() == LAYOUT.keys() - {"custom_traits"}
    claims = [(text, LAYOUT[name]) for name, text in _OFFSETS.items()] + _NEIGHBOURS
    source = tmp_path / "layout.cpp"
    source.write_text(
        f"#include <{header}>\n"
        "using namespace c10;\n"
        "using torch::autograd::AutogradMeta;\n"
        + "".join(f"static_assert({text} == {offset});\n" for text, offset in claims)
    )
    folders = (include, include / "torch/csrc/api/include", sysconfig.get_path("include"))
    options = ["-std=c++20", "-fsyntax-only", "-fno-access-control", "-w", *(f"-I{it}" for it in folders)]
    result = subprocess.run([compiler, *options, source], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("separate_is_enough", [False, True])
def test_a_relation_by_layout_agrees_with_its_function(separate_is_enough):
    generator, asked = random.Random(0), []
    buffers = [torch.arange(36).reshape(6, 6) + 100 * it for it in range(2)]

    def are_disjoint(*views):
        elements = [it for view in views for it in view.flatten().tolist()]
        return len(set(elements)) == len(elements)

    def view():
        row, column, step = generator.randrange(6), generator.randrange(6), generator.choice((1, 1, 2))
        buffer = buffers[generator.random() < 0.1]
        return generator.choice((buffer[row, ::step], buffer[:, column], buffer[row : row + 2], buffer[:0]))

    builder, test = TreeBuilder(), lambda *views: asked.append(None) or are_disjoint(*views)
    places = [builder.root.at(steps.Local(name, 0)) for name in "abc"]
    builder.relate(None, places, lambda at: _core.Relation.by_layout(at, test, separate_is_enough))
    entry = _core.Entry(builder.build().tree)
    for _ in range(1000):
        views = {name: view() for name in "abc"}
        assert entry.check(views) == are_disjoint(*views.values())
    for views in (buffers[0][:3], buffers[0].t()[:3]):
        asked.clear()
        assert all(entry.check(dict(zip("abc", views, strict=True))) for _ in range(5))
        assert len(asked) <= (not (separate_is_enough and views.is_contiguous()))
