"""Each change between two runs is a miss that says why, and what cannot be described is not saved."""

import importlib
import sys

import pytest
import torch

import tripguard

pytestmark = pytest.mark.filterwarnings("error::tripguard.TripguardWarning")

LIBRARY = """
    SCALE = 2
    Pair = collections.namedtuple("Pair", "low high")
    pair = Pair(1, 2)

    class Mode(enum.Enum):
        FAST = 3

    @dataclasses.dataclass(frozen=True)
    class Options:
        gain: int = 8

    class Base(nn.Module):
        shift = 4

        def finish(self, x):
            return x.sin()

    class Block(Base):
        def forward(self, x, power=2):
            return self.finish(x**power + self.shift)

    @torch.compiler.allow_in_graph
    def opaque(x):
        return x.cos() * SETTING

    @torch.compiler.assume_constant_result
    def offset():
        return os.cpu_count() * 0 + len(open(os.devnull).name) + 5

    SETTING, activation, block, mode = 1.5, F.gelu, Block(), Mode.FAST

    def target(x):
        parts = [x * SCALE, x * mode.value, block(x), activation(x), opaque(x), x + offset(), x * pair.low]
        return torch.stack([*parts, x * Options().gain, x * len(list(Mode))])
"""
EDITS = {
    "SCALE: 2 -> 9": ("SCALE = 2", "SCALE = 9"),
    "Mode has changed": ("FAST = 3", "FAST = 9"),
    "class Mode": ("FAST = 3", "FAST = 3\n        SLOW = 4"),
    "shift: 4 -> 9": ("shift = 4", "shift = 9"),
    "Base.finish has changed": ("x.sin()", "x.tan()"),
    "finish": ("class Block(Base):", "class Block(Base):\n        finish = lambda self, x: -x"),
    "__defaults__[0]: 2 -> 3": ("power=2", "power=3"),
    "activation": ("F.gelu", "F.silu"),
    "opaque has changed": ("x.cos()", "x.exp()"),
    "SETTING: 1.5 -> 2.5": ("= 1.5", "= 2.5"),
    "offset has changed": ("+ 5", "+ 9"),
    "class Pair has changed": ("low high", "high low"),
    "Options.__init__.__defaults__[0]: 8 -> 9": ("int = 8", "int = 9"),
    "_forward_hooks": (
        "    def target",
        "    block.register_forward_hook(lambda *it: -it[2])\n    def target",
    ),
    "the function's code has changed": ("x * SCALE", "x / SCALE"),
}


@pytest.mark.parametrize("said", EDITS)
def test_an_edit_is_a_miss_that_names_it(job, said):
    assert job.run(LIBRARY).saved_entries == 1, job.said
    assert job.run(LIBRARY.replace(*EDITS[said])).traced == 1
    assert job.rejected_entries == 1 and said.removesuffix(" has changed") in " ".join(job.said)
    assert job.run(LIBRARY).traced == 0


CHECKED = """
    import abc, collections.abc, typing

    class Thing:
        def run(self): ...

    @typing.runtime_checkable
    class Runs(typing.Protocol):
        def run(self):
            "Of the protocol."

    class Kind(abc.ABC): ...

    Kind.register(Thing), collections.abc.Sequence.register(Thing)
    thing, kinds = Thing(), (Runs, Kind, collections.abc.Sequence)
    target = lambda x: x * sum([isinstance(thing, it) for it in kinds])
"""
ALIASED = """
    ALIASES = {"swish": 2}

    class Act(enum.Enum):
        SILU, RELU = 2, 3
        _missing_ = classmethod(lambda cls, name: cls(ALIASES[name]))

    target = lambda x: x * Act("swish").value
"""
MATCHED = """
    import re

    pattern = re.compile("layer|" * 50 + "head")
    target = lambda x: x * (2 if pattern.match("head") else 3)
"""
NESTED = """
    import json

    settings = torch.compiler.assume_constant_result(lambda: json.loads(json.__text__))
    json.__text__ = "[[[[[[[[2]]]]]]]]"
    target = lambda x: x * settings()[0][0][0][0][0][0][0][0]
"""
PRINTED = """
    NAMES = {"a": "relu"}

    class Act(enum.Enum):
        A = "a"

        def __str__(self):
            return NAMES[self.value]

    target = lambda x: getattr(F, f"{Act.A}")(x)
"""
SIGNED = """
    import inspect

    signature = inspect.signature(lambda x, gains=[[2]]: None)
    target = lambda x: x * signature.parameters["gains"].default[0][0]
"""
DECORATED = """
    @torch.compiler.allow_in_graph
    def shifted(x):
        return x + 1

    target = lambda x: shifted(x) * 2
"""
FIELDS = """
    Options = dataclasses.make_dataclass("Options", [("gain", int, 2)])
    target = lambda x: x * dataclasses.fields(Options)[0].default
"""
METADATA = """
    field = dataclasses.field(default=1, metadata={0: 2})
    Options = dataclasses.make_dataclass("Options", [("a", int, field)])
    target = lambda x: x * dataclasses.fields(Options())[0].metadata[0]
"""
POLYFILLED = """
    def gain(x, by=1):
        return x * GAIN

    def polyfill_for(by):
        return lambda x, _=1: x * by

    GAIN = 2
    torch.compiler.substitute_in_graph(gain, skip_signature_check=True)(polyfill_for(GAIN))
    target = lambda x: gain(x)
"""
FOLDED = {
    "a field's metadata": (METADATA, "0: 2", "0: 3"),
    "a polyfill's closure": (POLYFILLED, "GAIN = 2", "GAIN = 3"),
    "what Dynamo runs of an enum": (PRINTED, '"relu"', '"silu"'),
    "deep inside a signature": (SIGNED, "[[2]]", "[[3]]"),
    "a decorator that leaves the code as it is": (DECORATED, "@torch.compiler.allow_in_graph", ""),
    "a field's default": (FIELDS, "int, 2", "int, 3"),
    "a protocol's method": (CHECKED, "def run(self): ...", "def walk(self): ..."),
    "a protocol": (CHECKED, '"Of the protocol."', "pass\n        def walk(self): ..."),
    "a registration": (CHECKED, "Kind.register(Thing), ", ""),
    "a standard registration": (CHECKED, ", collections.abc.Sequence.register(Thing)", ""),
    "an enum's lookup": (ALIASED, '"swish": 2', '"swish": 3'),
    "the end of a long pattern": (MATCHED, '+ "head"', '+ "tail"'),
    "a deep constant result": (NESTED, "[2]", "[3]"),
}


@pytest.mark.parametrize("name", FOLDED)
def test_an_answer_that_was_compiled_in_is_checked_again(job, name):
    source, *edit = FOLDED[name]
    assert job.run(source).run(source).traced == 0, job.said
    assert job.run(source.replace(*edit)).traced == 1


def test_a_default_that_the_code_does_not_read_hits(job):
    source = """
        fields = [("gain", int, 2), ("name", str, os.urandom(4).hex())]
        Options = dataclasses.make_dataclass("Options", fields)
        options = Options()
        target = lambda x: x * options.gain
    """
    assert job.run(source).run(source).traced == 0, job.said


def test_another_limit_of_the_interpreter_is_a_miss(job):
    source, limit = "import sys\ntarget = lambda x: x * sys.getrecursionlimit()", sys.getrecursionlimit()
    assert job.run(source).run(source).traced == 0, job.said
    try:
        sys.setrecursionlimit(limit + 1)
        assert job.run(source).traced == 1
    finally:
        sys.setrecursionlimit(limit)


def test_a_package_that_is_installed_or_upgraded(job, tmp_path, monkeypatch):
    source = """
        import importlib.metadata, importlib.util

        def target(x):
            version = int(importlib.metadata.version("quick"))
            return x * version * (2 if importlib.util.find_spec("quick") else 3)
    """
    (about := tmp_path / "quick-1.dist-info" / "METADATA").parent.mkdir()
    about.write_text("Name: quick\nVersion: 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert job.run(source).run(source).traced == 0, job.said
    about.write_text("Name: quick\nVersion: 2\n")
    assert job.run(source).said == ["version(...) has changed"]
    (tmp_path / "quick.py").touch()
    importlib.invalidate_caches()
    assert job.run(source).said == ["find_spec(...) has changed"]


def test_a_constant_result_is_asked_for_again(job, tmp_path):
    source = f"""
        from numpy import fromfile  # it opens the file in C, where no guard looks

        path = {str(tmp_path / "f")!r}
        gain = torch.compiler.assume_constant_result(lambda power: len(fromfile(path, "u1")) ** power)
        target = lambda x: x * gain(2)
    """
    for text, traced in (("ab", 1), ("cd", 0), ("abc", 1)):
        (tmp_path / "f").write_text(text)
        assert job.run(source).traced == traced
    assert "gives another result" in job.said[0]


def test_a_file_that_untraced_code_reads_is_checked(job, tmp_path):
    source = f"""
        @torch.compiler.allow_in_graph
        def scaled(x):
            with open({str(tmp_path / "gain")!r}) as file:
                return x * int(file.read())

        target = lambda x: scaled(x)
    """
    for text, traced in (("2", 1), ("2", 0), ("3", 1)):
        (tmp_path / "gain").write_text(text)
        assert job.run(source).traced == traced
    assert "file_contents" in job.said[0]


def test_a_graph_break_that_has_been_mended_is_gone(job):
    source = "def inner(x):\n    print(end='')\n    return x.cos()\ntarget = lambda x: inner(x + 1) * 2"
    assert job.run(source).traced == 3
    job.run(source.replace("print(end='')", "pass"))
    assert (job.traced, job.loaded_entries) == (1, 0)


def test_two_classes_that_have_become_one(job):
    source = """
        make = lambda: type("Kind", (), {})
        first = make()
        second = make()
        target = lambda x: x * (2 if first is second else 3)
    """
    assert job.run(source).run(source).traced == 0
    assert job.run(source.replace("second = make()", "second = first")).traced == 1


def test_a_class_that_is_pinned_at_one_source_and_read_at_another(job):
    source = """
        make = lambda gain: type("Kind", (), {"gain": gain})
        Kind = make(2)
        instance = Kind()
        target = lambda x: x * Kind.gain * (3 if type(instance) is Kind else 5)
    """
    assert job.run(source).run(source).traced == 0
    assert job.run(source.replace("= Kind()", "= make(2)()")).traced == 1


def test_a_pytree_class_with_other_rules(job):
    source = """
        from torch.utils import _pytree

        class Box:
            def __init__(self, item):
                self.item = item

        _pytree.register_pytree_node(Box, lambda it: ([it.item], None), lambda items, _: Box(*items))
        target = lambda x: _pytree.tree_leaves(Box(x))[0] + 1
    """
    for edit, traced in ((source, 1), (source, 0), (source.replace("[it.item]", "[-it.item]"), 1)):
        assert job.run(edit).traced == traced, job.said
        torch.utils._pytree._deregister_pytree_node(job.module.Box)


def test_a_custom_operator_with_another_rule(job):
    source = """
        @torch.library.custom_op("saving::scale", mutates_args=())
        def scale(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        scale.register_fake(lambda x: torch.empty_like(x))
        scale.register_autograd(lambda ctx, gradient: gradient * 5)
        target = lambda x: scale(x)

        def run(function):
            x = torch.ones(2, requires_grad=True)
            return torch.autograd.grad(function(x).sum(), x)
    """
    assert job.run(source).run(source).traced == 0, job.said
    assert job.run(source.replace("* 5", "* 7")).traced == 1
    assert job.run(source.replace("x * 2", "x * 3")).traced == 0  # the kernel itself runs live


PLAIN = "target = lambda x: x + 1"


@pytest.mark.parametrize(
    "said, backend, options, patch",
    [
        ("the backend: aot_eager -> eager", "eager", {}, {}),
        ("fullgraph: False -> True", "aot_eager", {"fullgraph": True}, {}),
        ("assume_static_by_default: True -> False", "aot_eager", {"dynamic": True}, {}),
        ("specialize_float: False -> True", "aot_eager", {}, {"specialize_float": True}),
    ],
)
def test_another_setting_is_a_miss(job, said, backend, options, patch):
    job.run(PLAIN)
    with torch._dynamo.config.patch(patch):
        assert job.run(PLAIN, backend, options).traced == 1 and said in " ".join(job.said)


def test_a_setting_that_has_no_say_hits(job):
    job.run(PLAIN)
    with torch._dynamo.config.patch(recompile_limit=99, debug_dir_root="elsewhere"):
        assert job.run(PLAIN).traced == 0


@pytest.mark.parametrize("name", ["PyTorch's version", "Tripguard's version", "the processor"])
def test_another_installation_is_a_miss(job, monkeypatch, name):
    from tripguard._dynamo.saving import settings

    job.run(PLAIN)
    monkeypatch.setitem(settings._installation(), name, "another")
    assert job.run(PLAIN).traced == 1 and job.said[0].startswith(name)


def test_inductor_s_options_are_in_the_key(job):
    from tripguard._dynamo.saving import errors, settings

    def key(**options):
        callback = torch._dynamo.optimize("eager").callback
        return settings.of_compile(callback, torch._TorchCompileInductorWrapper(None, options, None))

    assert key() == key() != key(max_autotune=True)
    with pytest.raises(errors.NotSaveable, match="uuid"):
        key(post_grad_custom_post_pass=lambda graph: None)


UNSAVEABLE = {
    "a count, whose state Tripguard cannot read": """
        import itertools

        Kind = enum.Enum("Kind", {"A": itertools.count()})
        target = lambda x: x * len(Kind.A.name)
    """,
    "calls monotonic": """
        import time

        class Act(enum.Enum):
            A = 1

            def __str__(self):
                return "relu" if time.monotonic() else "silu"

        target = lambda x: getattr(F, f"{Act.A}")(x)
    """,
    "hash()": "target = lambda x: x * (hash('a') % 7)",
    "computes with an id()": "it = nn.ReLU()\ntarget = lambda x: x * (id(it) % 4096)",
    "differs in each process": "it = nn.ReLU()\ntarget = lambda x: x * (f'{id(it)}' in os.environ)",
    "at program.py:2. Move that out": "target = lambda x: x * (2 if hash('a') > 0 else 3)",
    "has its address": """
        target = lambda x: (x + 1, f"{target}")
        run = lambda function: function(torch.ones(2))[0]
    """,
    "walks a set of strings": "target = lambda x: x * sum([len(it) for it in {'q', 'k', 'v'}])",
    "assume_constant_result": """
        table = torch.compiler.assume_constant_result(lambda: torch.ones(4))
        target = lambda x: x * table()
    """,
}


@pytest.mark.parametrize("said", UNSAVEABLE)
def test_what_cannot_be_described_is_traced_as_usual(job, said, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    job.run(UNSAVEABLE[said])
    assert job.unsaveable_entries == 1 and said in job.said[0] and not job.files()


def test_frozen_weights_are_compiled_as_on_stock(job):
    from tripguard._dynamo.saving import errors, settings

    backend = torch._TorchCompileInductorWrapper(None, {"freezing": True}, None)
    with torch.no_grad(), pytest.raises(errors.NotSaveable, match="freezing"):
        settings.of_compile(torch._dynamo.optimize("eager").callback, backend)


def test_a_backend_of_the_user_s_is_always_called(job):
    graphs = []
    for _ in range(2):
        job.run(PLAIN, lambda graph, _: graphs.append(graph) or graph)
    assert len(graphs) == 2 and "only the backends" in job.said[0]


def test_an_entry_that_lacks_guards_is_not_saved(job):
    with tripguard.relax(guard="CLASS_LOOKUP"):
        assert job.run(PLAIN).unsaveable_entries == 1
    with pytest.warns(tripguard.TripguardWarning, match="needs the strict guards"):
        job.run(PLAIN, strict=False)
    assert not job.files()
