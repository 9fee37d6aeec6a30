import collections
import enum
import gc
import io
import os
import threading
import weakref

import pytest

import tripguard
from tripguard import _core
from tripguard._reports import history

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.usefixtures("enabled")
needs_watchers = pytest.mark.skipif(not _core.can_watch_dicts(), reason="needs dict watchers")

X = torch.ones(2, 2)
GAIN = "low"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.proj = nn.Linear(2, 2)
        self.scale = 2

    def forward(self, x):
        return self.proj(x) * self.scale


class Stack(nn.Module):
    def __init__(self, depth=3):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(depth))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def compiled(function, *arguments, **options):
    function = torch.compile(function, backend="eager", **options)
    function(*arguments)
    return function


def told():
    return {change.source: (change.before, change.after) for change in tripguard.explain()[-1].changes}


def only_change():
    (change,) = tripguard.explain()[-1].changes
    return change


Side = enum.Enum("Side", "left right middle")


@pytest.mark.parametrize("keys", [list(Side), [int, float, str]])
def test_a_new_key_of_any_type_does_not_shift_the_others(keys):
    first, second, new = keys
    old = {first: 1, second: True}
    step = compiled(lambda x, table: x + sum(it for _, it in table.items()), X, old, dynamic=False)
    step(X, {new: 2.0, **old})
    assert sorted(told().values()) == [("2", "3"), ("absent", "present")]


def test_values_are_not_compared_across_keys_that_are_known_by_address():
    first, second, new = Block(), Block(), Block()
    old = {first: 1, second: True}
    step = compiled(lambda x, table: x + sum(it for _, it in table.items()), X, old, dynamic=False)
    step(X, {new: 2.0, **old})
    assert told().keys() == {"len(table)", "table.keys()[0,1]"}
    step(X, {first: 1, second: False})
    assert told() == {"table.values()[1]": ("True", "False")}


def test_a_shorter_list_is_one_change():
    compiled(lambda x, items: x + sum(items), X, [X + 1, X + 2, X + 3])(X, [X + 1])
    assert told() == {"len(items)": ("3", "1")}


def test_sizes_that_were_equal_are_not_blamed_on_the_layout():
    compiled(lambda x: x + 1, torch.ones(4, 4), dynamic=True)(torch.ones(4, 5))
    assert "use_duck_shape" in only_change().advice


def test_a_hook_that_is_removed_or_replaced_is_one_plain_change():
    model = Block()
    hook = model.proj.register_forward_pre_hook(lambda *_: None)
    step = compiled(model, X)
    hook.remove()
    with pytest.raises(tripguard.RecompileError) as removed, tripguard.no_recompiles():
        step(X)
    (change,) = removed.value.recompile.changes
    assert (change.source, change.after) == ("self.proj._forward_pre_hooks", "0 hooks")
    model.proj.register_forward_pre_hook(lambda _, inputs: inputs)
    step(X)
    assert only_change().kind == "hook" and "<value" not in str(tripguard.explain())
    assert "forward pre-hook 1 of self.proj" in told()


def test_a_first_compile_is_no_recompile():
    compiled(Stack(), X)(X)
    assert list(tripguard.explain()) == []
    assert "No recompiles" in str(tripguard.explain())


def test_every_failing_guard_is_named_with_the_line_that_relied_on_it():
    model = Stack()
    step = compiled(model, X)
    model.layers[0].register_forward_hook(lambda *_: None)
    model.layers[1].proj.weight.requires_grad_(False)
    model.layers[2].scale = 3
    step(X)
    assert told() == {
        "self.layers[0]._forward_hooks": ("0 hooks", "1 hook"),
        "self.layers[1].proj.weight.requires_grad": ("True", "False"),
        "self.layers[2].scale": ("2", "3"),
    }
    (record,) = tripguard.explain()
    assert (record.function, record.outcome, record.called_at.text) == (
        "Stack.forward",
        "compiled",
        "step(X)",
    )
    assert record.seconds > 0
    assert {it.kind: (it.strict, it.relied_on_at.text, bool(it.advice)) for it in record.changes} == {
        "hook": (True, "x = layer(x)", True),
        "requires_grad": (False, "return self.proj(x) * self.scale", True),
        "counter": (False, "return self.proj(x) * self.scale", True),
    }


@pytest.mark.parametrize("depth", [3, pytest.param(36, marks=pytest.mark.slow)])
def test_three_changes_to_qwen3_take_under_thirty_lines(depth):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "head_dim": 4}
    config = transformers.Qwen3Config(
        num_hidden_layers=depth, num_attention_heads=2, num_key_value_heads=2, **sizes
    )
    model, tokens = transformers.Qwen3ForCausalLM(config).eval(), torch.ones(1, 2, dtype=torch.long)
    step = torch.compile(model, backend="eager")
    step(tokens, use_cache=False)
    model.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    model.model.layers[1].mlp.up_proj.weight.requires_grad_(False)
    model.model.layers[2].self_attn.scaling = 0.25
    with pytest.raises(tripguard.RecompileError), tripguard.no_recompiles():
        step(tokens, use_cache=False)
    text = str(tripguard.explain())
    assert len(text.splitlines()) < 30
    assert " self.model.layers[0].mlp._forward_hooks: 0 hooks -> 1 hook" in text
    assert " self.model.layers[1].mlp.up_proj.weight.requires_grad: True -> False" in text
    assert " self.model.layers[2].self_attn.scaling: 0.5 -> 0.25" in text


def test_the_same_change_in_many_layers_is_one_line():
    model = Stack(5)
    step = compiled(model, X)
    for layer in model.layers:
        layer.scale = 5
    step(X)
    change = only_change()
    assert (change.source, change.count) == ("self.layers[0..4].scale", 5)
    assert sorted(change.sources) == [f"self.layers[{index}].scale" for index in range(5)]
    assert str(tripguard.explain()).count("2 -> 5") == 1


def test_the_nearest_entry_is_not_always_the_latest():
    step = compiled(lambda x, a, b, c: x * len(a + b + c), X, "a", "a", "a")
    step(X, "b", "b", "b")
    step(X, "a", "a", "c")
    assert told() == {"c": ("'a'", "'c'")}
    assert tripguard.explain()[-1].entries == 2


@pytest.mark.parametrize("last", "abc")
def test_of_equally_near_entries_the_one_that_served_the_last_call_is_taken(last):
    step = compiled(lambda x, name: x * len(name), X, "a")
    for name in ("b", "c", "c", "c", "a", "b", last, "d"):
        step(X, name)
    assert told() == {"name": (repr(last), "'d'")}


def test_nearness_is_in_changes_and_not_in_guards():
    model = Stack()
    step = compiled(lambda x: model(x), X, dynamic=False)
    model.requires_grad_(False)
    model.layers[0].scale = 3
    step(torch.ones(3, 2).to_sparse().to_dense())
    for layer in model.layers:
        layer.scale = 3
    step(X)  # two guards differ from the second entry, and nine from the first
    assert set(told()) == {"x.shape", "model.layers[1,2].scale"}
    step = compiled(lambda x: x + 1, torch.ones(3).double(), dynamic=False)
    step(X)
    step(torch.ones(3))  # one guard differs from each
    step(X)
    step(torch.ones(4).double())
    assert told() == {"x.shape": ("(3)", "(4)")}


def test_what_only_follows_from_another_change_is_left_out():
    step = compiled(lambda x: x + 1 if len(x) > 4 else x, torch.ones(6, 2), dynamic=True)
    step(torch.ones(3))
    assert list(told()) == ["x.shape"]


@pytest.mark.parametrize(
    ("second", "source", "before", "after", "kind"),
    [
        (torch.ones(3, 2), "x.shape", "(2, 2)", "(3, 2)", "size"),
        (torch.ones(2), "x.shape", "(2, 2)", "(2)", "rank"),
        (X.t(), "x.stride()", "(2, 1)", "(1, 2)", "stride"),
        (X.double(), "x.dtype", "torch.float32", "torch.float64", "dtype"),
        (X.to("meta"), "x.device", "cpu", "meta", "dtype"),
        (nn.Parameter(X), "type(x)", "Tensor", "Parameter", "type"),
    ],
)
def test_a_tensor_is_told_by_what_differs(second, source, before, after, kind):
    compiled(lambda x: x + 1, X)(second)
    change = only_change()
    assert (change.source, change.before, change.after, change.kind) == (source, before, after, kind)


def test_a_shape_guard_shows_the_size_and_the_branch():
    def branch(x):
        return x + 1 if x.size(0) > 4 else x - 1

    compiled(branch, torch.ones(8), dynamic=True)(torch.ones(3))
    change = only_change()
    assert (change.kind, change.after) == ("shape", "False, as x.size(0) = 3")
    assert "x.size(0) > 4" in change.relied_on_at.text


def test_aliasing_names_both_values():
    compiled(lambda a, b: a + b, X, X.clone())(X, X)
    assert told() == {"a is b": ("False", "True")}


def test_global_state_and_globals(monkeypatch):
    step = compiled(lambda x: x * len(GAIN), X)
    monkeypatch.setitem(globals(), "GAIN", "high")
    with torch.no_grad():
        step(X)
    assert told() == {"torch's grad_mode": ("True", "False"), "GAIN": ("'low'", "'high'")}


def test_a_new_lambda_gets_its_advice():
    functions = [lambda x: x + 1, lambda x: x + 2]
    compiled(lambda x, f: f(x), X, functions[0])(X, functions[1])
    change = only_change()
    assert (change.source, change.kind) == ("f", "function")
    assert "lambda" in change.advice


def test_an_entry_that_died_with_its_object_is_explained():
    step = compiled(lambda x, f: f(x), X, eval("lambda x: x + 1"))
    gc.collect()
    step(X, eval("lambda x: x + 2"))
    change = only_change()
    assert change.source == "f"
    assert "lambda" in change.advice


def test_a_patched_class_is_named(monkeypatch):
    step = compiled(Stack(1), X)
    monkeypatch.setattr(Block, "forward", lambda self, x: x * 2)
    step(X)
    assert "<lambda> (test_explain.py:" in told()["Block.forward"][1]


def test_builtin_containers_are_spelled_with_indices_and_are_separate_functions():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    step = compiled(model, X)
    compiled(nn.Linear(2, 2), X)
    assert not tripguard.explain()
    model[0].bias.requires_grad_(False)
    step(X)
    assert told() == {"self[0].bias.requires_grad": ("True", "False")}
    assert tripguard.explain()[-1].function == "Sequential.forward"


def test_a_dict_that_is_guarded_in_order_is_spelled_by_key():
    def total(x, table):
        return x * len("".join(key + value for key, value in table.items()))

    compiled(total, X, collections.OrderedDict(a="1", b="2"))(X, collections.OrderedDict(a="1", b="3"))
    assert told() == {"table['b']": ("'2'", "'3'")}


def walk(x, **kwargs):
    for key, value in kwargs.items():
        x = x + len(key) + value
    return x


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        (
            {"mask": X, "keep": 1, "use_cache": True},
            {"len(kwargs)": ("2", "3"), "kwargs['mask']": ("absent", "present")},
        ),
        ({"use_cache": True}, {"len(kwargs)": ("2", "1"), "kwargs['keep']": ("present", "absent")}),
        (
            {"use_cache": False, "keep": 1},
            {
                "order of kwargs": ("'keep' before 'use_cache'", "'use_cache' before 'keep'"),
                "kwargs['use_cache']": ("True", "False"),
            },
        ),
    ],
)
def test_keyword_arguments_are_compared_by_name(keywords, expected):
    step = torch.compile(walk, backend="eager")
    step(X, keep=1, use_cache=True)
    step(X, **keywords)
    assert told() == expected


def test_an_argument_that_has_become_a_keyword_is_not_called_absent():
    step = compiled(nn.Softmax(0), X)
    step(input=X)
    assert told()["input"] == ("passed by position", "not passed by position")


@pytest.mark.parametrize(("first", "second"), [((1, 31), (1, 1)), ((1, 4), (3, 4)), ((2, 4), (0, 4))])
@pytest.mark.parametrize("dynamic", [None, True])
def test_dynamic_shapes_are_not_advised_for_a_size_of_zero_or_one(first, second, dynamic):
    compiled(lambda x: x + 1, torch.ones(first), dynamic=dynamic)(torch.ones(second))
    assert {(it.kind, "dynamic=True" in it.advice) for it in tripguard.explain()[-1].changes} == {
        ("size_0_or_1", False)
    }


def test_a_size_that_is_fixed_only_by_matching_another_still_gets_dynamic_shapes_advised():
    first = torch.ones(4)
    torch._dynamo.maybe_mark_dynamic(first, 0)
    compiled(lambda x, y: x + y, first, torch.ones(4))(torch.ones(5), torch.ones(5))
    assert {it.kind for it in tripguard.explain()[-1].changes} == {"size"}


@pytest.mark.parametrize(
    ("second", "change"),
    [
        (torch.ones(3, 4), ("x is a view", "True", "False")),
        (torch.ones(12).view(3, 4), ("x._base.dim()", "more than 1", "1")),
    ],
)
def test_the_base_of_a_view_is_not_called_a_constant(second, change):
    step = compiled(lambda x: x + 1, torch.ones(5, 4)[:3], dynamic=True)
    with pytest.raises(tripguard.RecompileError), tripguard.no_recompiles():
        step(second)
    changes = tripguard.explain()[-1].changes
    assert change in [(it.source, it.before, it.after) for it in changes]
    assert all(it.kind == "view" and ".clone()" in it.advice for it in changes)


def test_a_member_of_an_enum_is_one_change():
    mode = enum.Enum("Mode", ["TRAIN", "TEST"])
    compiled(lambda x, it: x + it.value * len(it.name), X, mode.TRAIN)(X, mode.TEST)
    # Older releases of PyTorch guard the public attributes.
    assert told() == {"it": ("TRAIN", "TEST")} or told().keys() == {"it", "it.name", "it.value"}


def test_another_backend():
    def double(x):
        return x * 2

    compiled(double, X)
    torch.compile(double, backend=lambda graph, _: graph.forward)(X)
    assert (only_change().source, only_change().before) == ("the backend", "eager")


def test_an_entry_on_stock_guards_is_explained_too():
    tripguard.disable()
    step = compiled(lambda x, word: x * len(word), X, "a")
    with pytest.warns(tripguard.TripguardWarning):
        tripguard._warnings._given.clear()
        tripguard.enable()
    step(X, "b")
    assert only_change().source == "word == 'a'"


def test_the_recompile_limit_is_an_outcome():
    with torch._dynamo.config.patch(recompile_limit=1):
        compiled(lambda x, word: x * len(word), X, "a")(X, "bb")
    assert tripguard.explain()[-1].outcome == "eager"


def test_the_value_of_an_environment_variable_is_never_shown(monkeypatch):
    monkeypatch.setenv("TRIPGUARD_TOKEN", "first-secret")
    step = compiled(lambda x: x * len(os.getenv("TRIPGUARD_TOKEN")), X)
    monkeypatch.setenv("TRIPGUARD_TOKEN", "second-secret")
    step(X)
    assert "os.environ['TRIPGUARD_TOKEN']" in told()
    assert "secret" not in repr(tripguard.explain()[-1])


def test_users_text_stays_text():
    from rich.console import Console

    key = "</script>[bold]\x1b[31m\n"
    compiled(lambda x, table: x * len(table[key]), X, {key: "a"})(X, {key: "[/b]"})
    typed = r"table['</script>[bold]\x1b[31m\n']: 'a' -> '[/b]'"
    console = Console(file=io.StringIO(), width=300)
    console.print(tripguard.explain())
    assert typed in str(tripguard.explain())
    assert typed in console.file.getvalue()
    assert "&lt;/script&gt;[bold]" in tripguard.explain()._repr_html_()
    assert "</script>" not in tripguard.explain()._repr_html_()


class Raising:
    def __repr__(self):
        raise ValueError


class Endless:
    def __repr__(self):
        return "\x07" + "x" * 10**6


@pytest.mark.parametrize(
    ("make", "start"),
    [
        (Raising, "<Raising object>"),
        (Endless, r"\x07xxx"),
        (lambda: 10**9999, "<int object>"),
        (lambda: torch.zeros(1000, 1000), "Tensor(float32, [1000, 1000])"),
        (lambda: list(range(10**5)), "[0, 1, 2, 3, 4, 5, ... 100,000 in all]"),
    ],
)
def test_awkward_values_are_summarised(make, start):
    step = compiled(lambda x, value: x + (value is None), X, None)
    with pytest.raises(tripguard.RecompileError) as raised, tripguard.no_recompiles():
        step(X, make())
    assert f"value: None -> {start}" in str(raised.value)
    assert len(only_change().after) <= 80


def test_no_user_object_is_kept_alive():
    tripguard.enable(trace_changes=_core.can_watch_dicts())
    model, x = Stack(1), torch.ones(3, 2)
    step = compiled(model, X)
    model.layers[0].scale = 7
    step(x)
    report, references = tripguard.explain(), [weakref.ref(model), weakref.ref(x)]
    del model, step, x
    gc.collect()
    assert len(report) == 1
    assert [reference() for reference in references] == [None, None]


def test_the_history_is_bounded_and_ends_with_a_reset():
    step = compiled(lambda x, word: x * len(word), X, "")
    for number in range(history.LENGTH + 6):
        with pytest.raises(tripguard.RecompileError), tripguard.no_recompiles():
            step(X, str(number))
    assert (len(tripguard.explain(1000)), tripguard.explain(1000).earlier) == (history.LENGTH, 6)
    assert len(tripguard.explain()) == 10
    torch.compiler.reset()
    assert not tripguard.explain()


@pytest.mark.parametrize(("last", "error"), [(0, ValueError), ("3", TypeError), (True, TypeError)])
def test_a_bad_count_is_refused(last, error):
    with pytest.raises(error, match="last must be"):
        tripguard.explain(last)


@needs_watchers
def test_the_line_that_made_the_change_is_named(monkeypatch):
    tripguard.enable(trace_changes=True)
    model = Stack()
    step = compiled(model, X)
    model.layers[0].register_forward_hook(lambda *_: None)
    model.layers[1].scale = 3
    model.layers[1].unrelated = 3
    model.layers[2].proj = nn.Linear(2, 2).requires_grad_(False)
    model.layers[1].proj.bias.data = torch.ones(1)
    step(X)
    lines = {it.source: it.changed_at and it.changed_at.text for it in tripguard.explain()[-1].changes}
    assert lines["self.layers[0]._forward_hooks"].startswith("model.layers[0].register_forward_hook")
    assert lines["self.layers[1].scale"] == "model.layers[1].scale = 3"
    assert lines["self.layers[2].proj.weight.requires_grad"].startswith("model.layers[2].proj = ")
    assert lines["self.layers[1].proj.bias.shape"] is None  # no watcher sees a tensor


@needs_watchers
def test_writes_are_followed_only_when_asked():
    before = _core.counters()["watched_dicts"]
    model = Stack(1)
    step = compiled(model, X)
    assert _core.counters()["watched_dicts"] <= before
    tripguard.enable(trace_changes=True)
    model.layers[0].scale = 3
    step(X)
    assert only_change().changed_at is None
    assert _core.counters()["watched_dicts"] > before
    tripguard.disable()
    assert _core.counters()["watched_dicts"] <= before


@pytest.mark.parametrize("fullgraph", [False, True])
def test_no_recompiles_raises_before_compiling_and_only_inside_its_block(fullgraph):
    with tripguard.no_recompiles():
        step = compiled(lambda x: x + 1, X, fullgraph=fullgraph)
        step(X)
    entries = tripguard.stats().entries
    with (
        pytest.raises(tripguard.RecompileError, match=r"x\.dtype: torch.float32 -> torch.int32") as raised,
        tripguard.no_recompiles(),
    ):
        step(X.int())
    assert (raised.value.recompile.outcome, tripguard.stats().entries) == ("refused", entries)
    assert step(X.int()).equal(X.int() + 1)


def test_no_recompiles_covers_what_follows_a_graph_break_even_if_errors_are_suppressed():
    def broken(x, words):
        torch._dynamo.graph_break()
        return x * len(words[0])

    step = compiled(broken, X, ["a"])
    with (
        torch._dynamo.config.patch(suppress_errors=True),
        pytest.raises(tripguard.RecompileError, match=r"broken, after line \d+"),
        tripguard.no_recompiles(),
    ):
        step(X, ["b"])


def test_no_recompiles_reports_another_threads_recompile():
    step, errors = compiled(lambda x: x + 1, X), []

    def work():
        try:
            step(X.int())
        except tripguard.RecompileError as error:
            errors.append(error)

    with pytest.raises(tripguard.RecompileError), tripguard.no_recompiles():
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert len(errors) == 1


def test_no_recompiles_refuses_to_pass_blindly():
    tripguard.disable()
    with pytest.raises(RuntimeError, match=r"tripguard\.enable"), tripguard.no_recompiles():
        pass
