"""No text of the program's reaches the folder, unless the compiled code needs it."""

import contextlib
import re
import sys
import zipfile
import zlib

import pytest
import torch

import tripguard
from tripguard._dynamo.runtime import entries

pytestmark = pytest.mark.filterwarnings("error::tripguard.TripguardWarning")

TOKEN = "OnlyLettersInThisToken"
# Each uses TOKEN, which the program has taken out of the environment.
USES = {
    "compared": "target = lambda x: x * (2 if TOKEN == 'other' else 3)",
    "in a header": "HEADER = f'Bearer {TOKEN}'\ntarget = lambda x: x * (2 if HEADER else 3)",
    "reversed": "TEXT = TOKEN[::-1] + TOKEN\ntarget = lambda x: x * len(TEXT)",
    "in bytes": "DATA = TOKEN.encode()\ntarget = lambda x: x * len(DATA)",
    "among arguments": "ARGV = ['t', '--token', TOKEN]\ntarget = lambda x: x * (2 if '-d' in ARGV else 3)",
    "in a bytearray": "DATA = bytearray(TOKEN, 'ascii')\ntarget = lambda x: x * (DATA == b'Another')",
    "in a subclass": "TEXT = type('Text', (str,), {})(TOKEN)\ntarget = lambda x: x * (TEXT == 'a')",
    "as the argument of a cached function": """
        width = functools.cache(lambda text: len(text))

        @torch.compiler.allow_in_graph
        def scaled(x):
            return x * width(TOKEN)

        target = lambda x: scaled(x)
    """,
    "as a file that is looked for": """
        @torch.compiler.allow_in_graph
        def scaled(x):
            return x * (2 + os.path.exists(TOKEN))

        target = lambda x: scaled(x)
    """,
    "as a key": "GAINS = {TOKEN: 2}\ntarget = lambda x: x * GAINS[TOKEN]",
    "as a key that is walked": "GAINS = {TOKEN: 2, 'b': 3}\ntarget = lambda x: x * sum(GAINS.values())",
    "as the key of a tensor": "GAINS = {TOKEN: torch.ones(4)}\ntarget = lambda x: x * GAINS[TOKEN]",
    "in a key": "GAINS = {(TOKEN, 1): 2}\ntarget = lambda x: x * GAINS[TOKEN, 1]",
    "as a key that is absent": "GAINS = {'a': 2}\ntarget = lambda x: x * GAINS.get(TOKEN, 3)",
    "stripped": "LINE, GAINS = TOKEN + '\\n', {'a': 2}\ntarget = lambda x: x * GAINS.get(LINE.strip(), 3)",
    "joined": "GAINS = {'a': 2}\ntarget = lambda x: x * GAINS.get(f'user-{TOKEN}', 3)",
    "in a set": "KNOWN = {TOKEN, 'b'}\ntarget = lambda x: x * (TOKEN in KNOWN) * len(KNOWN)",
    "in a dataclass": """
        Login = dataclasses.make_dataclass("Login", ["token"], frozen=True)
        login = Login(TOKEN)
        target = lambda x: x * (login == Login("other"))
    """,
    "in an enum": "Keys = enum.Enum('Keys', {'MAIN': TOKEN})\ntarget = lambda x: x * len(Keys.MAIN.value)",
    "as a default": "def helper(x, token=TOKEN): return x * len(token)\ntarget = lambda x: helper(x)",
    "returned": """
        HEADER = f"Bearer {TOKEN}"
        target = lambda x: (x + 1, HEADER.split()[1], f"https://{HEADER}@host", HEADER.encode())
        run = lambda function: (lambda y, *texts: y * len(str(texts)))(*function(torch.ones(2)))
    """,
    "from the environment": """
        os.environ["SAVING_HEADER"] = f"Bearer {TOKEN}"
        target = lambda x: (x + 1, os.environ["SAVING_HEADER"].split()[1])
        run = lambda function: (lambda y, text: y * len(text))(*function(torch.ones(2)))
    """,
    "in untraced code": """
        GAINS = {TOKEN: 2}

        @torch.compiler.allow_in_graph
        def scaled(x):
            return x * GAINS[TOKEN] * len(TOKEN)

        target = lambda x: scaled(x)
    """,
    "as a constant result": """
        token = torch.compiler.assume_constant_result(lambda: TOKEN)
        target = lambda x: x * len(token())
    """,
    "before a graph break": """
        def report(x):
            print(end=TOKEN[:0] if TOKEN else "")
            return x + 1

        target = lambda x: report(x * 2)
    """,
    "as the key of a number that changes": """
        STEPS = {TOKEN: 2}
        target = lambda x: x * STEPS[TOKEN]
        run = lambda function: [(STEPS.update({TOKEN: it}), function(torch.ones(2)))[1] for it in (2, 3, 4)]
    """,
}


def contents(folder):
    """Each part of each entry, with whatever it has compressed."""
    for file in folder.rglob("*.tripguard"):
        with zipfile.ZipFile(file) as archive:
            for data in map(archive.read, archive.namelist()):
                yield data
                for start in re.finditer(b"\x78\x01", data):
                    with contextlib.suppress(zlib.error):
                        yield zlib.decompressobj().decompress(data[start.start() :])


def program(use, token):
    indent = " " * 8 * use.startswith("\n")
    sys.token_of_a_test = token
    return f"{indent}TOKEN = __import__('sys').token_of_a_test\n{use}"


@pytest.fixture(autouse=True)
def _clean_up(monkeypatch):
    monkeypatch.setattr(sys, "token_of_a_test", None, raising=False)
    monkeypatch.setenv("SAVING_HEADER", "")


@pytest.mark.parametrize("name", USES)
def test_a_token_is_kept_out_and_still_guarded(job, name):
    use = USES[name]
    assert job.run(program(use, TOKEN)).said == []
    assert not any(TOKEN.lower().encode() in it.lower() for it in contents(job.folder))
    assert job.run(program(use, TOKEN)).traced == 0
    if name != "as a key that is walked":
        assert job.run(program(use, "Another")).traced and TOKEN not in str(job.said)


def test_so_are_the_argument_and_the_answer_of_an_opaque_objects_method(job):
    from torch._library import opaque_object

    class Login(opaque_object.CustomClassBase):
        def __init__(self, token):
            self.token = token

        def header(self, user):
            return user + self.token

    members = {"header": opaque_object.MemberType.USE_REAL}
    opaque_object.register_custom_class(Login, typ="symbolic", members=members)
    use = "target = lambda x, login: x * len(login.header(TOKEN))"
    for token, traced in ((TOKEN, 1), (TOKEN, 0), ("Another", 1)):
        compiled = torch.compile(job.start(program(use, TOKEN)).target, backend="eager")
        assert compiled(torch.ones(1), Login(token)) == len(TOKEN + token) and job.traced == traced
        assert compiled(torch.ones(1), Login(token)) and job.traced == traced and is_kept_out(job)
    assert compiled(torch.ones(1), Login("")) == len(TOKEN)


def test_a_short_token_is_kept_out_too(job):
    job.run(program(USES["compared"], "pw7-"))
    assert job.files() and not any(b"pw7-" in it for it in contents(job.folder))


def test_a_key_that_could_only_be_kept_in_the_clear_is_not_saved(job):
    job.run(program("GAINS = {'a': 2}\ntarget = lambda x: x * GAINS.get(TOKEN.upper(), 3)", TOKEN))
    assert not job.files() and "computes a text for GAINS" in job.said[0] and "program.py:4" in job.said[0]


def test_a_key_that_is_made_of_literals_and_numbers_is_saved(job):
    source = "GAINS, index = {'a': 2}, 3\ntarget = lambda x: x * GAINS.get(f'layer{index}', 3)"
    assert job.run(source).run(source).traced == 0


def test_hashes_are_salted(job, tmp_path):
    def texts():
        job.run(program(USES["compared"], TOKEN), "eager")
        with zipfile.ZipFile(*job.files()) as archive:
            return archive.read("texts")

    first, job.folder = texts(), tmp_path / "other"
    assert texts() != first


def test_weights_are_not_saved(job):
    job.run("target = nn.Linear(4, 64)")
    weights = job.module.target.weight.detach().numpy().tobytes()[:16]
    assert job.files() and not any(weights in it for it in contents(job.folder))


def test_a_variable_that_the_code_does_not_read_costs_no_miss(job, monkeypatch):
    source = "layer = nn.Dropout(0.0)\ntarget = lambda x: layer(x) * len(os.environ['SAVING_HEADER'])"
    for name, traced in (("training", 1), ("another", 0)):
        monkeypatch.setenv("SLURM_JOB_NAME", name)
        assert job.run(source).traced == traced
    monkeypatch.setenv("SAVING_HEADER", "set")
    assert job.run(source).traced == 1 and "os.environ['SAVING_HEADER']" in job.said[0]


def test_a_loaded_entry_explains_a_later_change(job):
    source = "MODE = 'fast' * 2\ntarget = lambda x: x * len(MODE)"
    module = job.run(source).run(source).module
    [entry] = entries.live_entries(module.target.__code__)
    assert entries.managed_entry(entry.guard_manager).is_loaded
    module.MODE = "slow"
    torch.compile(module.target, backend="aot_eager")(torch.linspace(-1, 1, 4))
    assert "MODE: 'fastfast' -> 'slow'" in " ".join(str(tripguard.explain()).split())


KEYED = "GAINS = {TOKEN: torch.ones(4, requires_grad=True)}\n"


def is_kept_out(job):
    return not any(TOKEN.lower().encode() in it.lower() for it in contents(job.folder))


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_key_of_an_input_is_kept_out_of_a_graph_that_trains(job, backend):
    use = KEYED + "target = lambda x: x * GAINS[TOKEN]\n"
    use += "run = lambda function: torch.autograd.grad(function(torch.ones(4)).sum(), GAINS[TOKEN])"
    assert job.run(program(use, TOKEN), backend).saved_entries == 1 and is_kept_out(job)
    assert job.run(program(use, TOKEN), backend).traced == 0


@pytest.mark.parametrize(
    ("tensor", "is_saved"),
    [
        ("GAINS[TOKEN]", False),
        ("pool._buffers[TOKEN]", False),
        ("LISTED['gain']", True),
        ("next(iter(layers)).weight[0]", True),
    ],
)
def test_dynamos_graph_is_saved_only_if_the_code_spells_out_the_keys_of_its_inputs(job, tensor, is_saved):
    use = KEYED + "LISTED, layers = {'gain': torch.ones(4)}, nn.Sequential(nn.Linear(4, 4))\n"
    use += "pool = type('Pool', (), {})()\npool._buffers = {TOKEN: torch.ones(4)}\n"
    use += "@torch.compiler.allow_in_graph\ndef doubled(x): return x * 2\n"
    use += f"target = lambda x: doubled(x) * {tensor}"
    assert job.run(program(use, TOKEN)).saved_entries == is_saved and is_kept_out(job)
    assert is_saved or "names an input after a dict's key" in job.said[0]
