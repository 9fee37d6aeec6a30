"""A nightly or a vendor's build gets the engine if it passes a trial, whose verdict is kept."""

import collections
import concurrent.futures
import os
import random
import sys
import threading
import time
import warnings

import pytest
import torch
from torch._C._dynamo.guards import GuardManager
from torch._dynamo.variables.misc import SuperVariable

import tripguard
from tripguard import _plugin
from tripguard._cli import main
from tripguard._dynamo.hooks import builder, survey, verdicts
from tripguard._dynamo.hooks.patches import name_of
from tripguard._graphs import probing
from tripguard._trial import calls, guards

NIGHTLY = "2.17.0a0+git1234567.nv27.01"
WITHOUT_HOOKS = GuardManager.generic_getattr_manager


@pytest.fixture
def nightly(stock, tmp_path):
    """Like `monkeypatch`. PyTorch has another version, and no verdict has been kept."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
        patch.setattr(torch, "__version__", type(torch.__version__)(NIGHTLY))
        yield patch
        restart()
    survey._release_for.cache_clear()
    probing.obstacle.cache_clear()


@pytest.fixture
def trials(nightly):
    """Puts a stand-in for the trial, which passes. Each run adds an item to the list."""
    runs = []
    nightly.setattr(verdicts, "_run_trial", lambda: runs.append(1))
    return runs


def restart():
    tripguard.disable()
    verdicts._verdict_for.cache_clear()


def has_engine():
    step, checks = torch.compile(lambda x: x + 1, backend="eager"), tripguard.stats().checks
    assert [step(torch.ones(())) for _ in range(3)] == [2] * 3
    torch._dynamo.reset()
    return tripguard.stats().checks > checks


@pytest.mark.parametrize("label", ["", "+cpu", "+cu130", "+rocm7.1", "+xpu"])
def test_an_official_release_needs_no_trial(trials, nightly, label):
    nightly.setattr(torch, "__version__", f"2.{survey.release()}.0{label}")
    tripguard.enable()
    assert (trials, _plugin.attachment().is_on("engine")) == ([], True)


@pytest.mark.parametrize("ending", ["a0+git12", ".dev20270101+cu130", "rc1", "+nv27.01", "+git12"])
def test_any_other_build_does(trials, nightly, ending):
    nightly.setattr(torch, "__version__", f"2.{survey.release()}.0{ending}")
    tripguard.enable()
    assert (trials, _plugin.attachment().is_on("engine")) == ([1], True)


def test_a_build_that_passes_gets_the_engine_and_the_process_is_left_alone(nightly, capfd):
    def state():
        compiles = dict(torch._dynamo.utils.counters["frames"]), torch._dynamo.convert_frame.FRAME_COUNTER
        generators = random.getstate(), torch.get_rng_state().tolist()
        return compiles, generators, torch.cuda.is_initialized(), dict(os.environ), tripguard.stats()

    with nightly.context() as job:  # a job's settings have no say in the verdict
        for name in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE", "TRIPGUARD_DISABLE"):
            job.setenv(name, "1")
        before = state()
        verdict = verdicts.of_this_build()
        assert state() == before
    assert verdict.problem is None
    assert capfd.readouterr() == ("", "")

    restart()
    nightly.delattr(verdicts, "_run_trial")
    with warnings.catch_warnings():
        warnings.simplefilter("error", tripguard.TripguardWarning)
        tripguard.enable()
    assert has_engine()
    assert main(["doctor"]) == 0
    said = capfd.readouterr().out
    assert "n/a  CUDA graphs that are captured by hand (it needs a known release)" in said
    assert all(it in said for it in ("engine has passed", f"kept in {verdict.file}", "on   the engine"))


def test_a_build_whose_guard_behaves_differently_keeps_its_own_evaluator(nightly, tmp_path, capsys):
    (tmp_path / "sitecustomize.py").write_text(
        "import torch._dynamo\n"
        "torch._C._dynamo.guards.GuardManager.add_length_check_guard = lambda *args, **kwargs: None"
    )
    nightly.setenv("PYTHONPATH", str(tmp_path))
    with pytest.warns(tripguard.TripguardWarning, match="own evaluator.*disagrees.*add_length_check_guard"):
        tripguard.enable()
    assert not has_engine()

    restart()
    nightly.delattr(verdicts, "_run_trial")
    assert main(["doctor"]) == 1
    said = capsys.readouterr().out
    assert all(it in said for it in ("engine has not passed", "kept in", "off  the engine: it disagrees"))


def test_a_job_starts_without_asking_which_release_it_has():
    """The answer is kept, and would be wrong while Dynamo is half imported."""
    rows = [it for it in survey.all_rows() if "startup" in it.needed_by]
    assert rows and all(it.is_same_in_all() for it in rows)


def test_a_build_with_a_row_that_differs_gets_no_trial(trials, nightly):
    nightly.delattr(SuperVariable, "_resolved_getattr_and_source")
    with pytest.warns(tripguard.TripguardWarning, match="the engine .this build differs"):
        tripguard.enable()
    assert (trials, has_engine()) == ([], False)


@pytest.mark.parametrize(
    ("program", "said"),
    [
        ("import os; os.kill(os.getpid(), 9)", "status -9"),
        ("raise OSError('no space')", "OSError: no space"),
        ("pass", "status 0"),
        ("import time; time.sleep(60)", "took more than"),
    ],
)
def test_a_trial_that_does_not_finish_is_tried_again_by_the_next_process(nightly, program, said):
    nightly.setattr(verdicts, "_PROGRAM", program)
    nightly.setattr(verdicts, "_PATIENCE", 0.5 if "sleep" in program else 600)
    assert said in verdicts.of_this_build().problem
    restart()
    nightly.setattr(verdicts, "_PROGRAM", f'print("{verdicts.ANSWER}null")')
    assert verdicts.of_this_build().problem is None


@pytest.mark.parametrize(
    ("name", "value"), [("executable", ""), ("executable", os.devnull), ("frozen", True)]
)
def test_a_process_that_cannot_start_python_has_no_engine(nightly, name, value):
    nightly.setattr(sys, name, value, raising=False)
    assert "did not finish" in verdicts.of_this_build().problem


def test_a_damaged_verdict_is_never_misread(nightly):
    nightly.setattr(verdicts, "_run_trial", lambda: "differs")
    file = verdicts._find().file
    whole = file.read_bytes()
    another = verdicts._record("of another build", None).encode()
    damaged = [whole.replace(b'"differs"', b"null"), another, b"null", b"[]", b"\xff", b"[" * 100_000]
    damaged += [whole[:it] for it in range(len(whole))]
    damaged += [whole[:it] + bytes([whole[it] ^ 1]) + whole[it + 1 :] for it in range(len(whole))]
    for it in damaged:
        file.write_bytes(it)
        assert verdicts._read(file) is None
    assert verdicts._find() == verdicts._read(file) == ("differs", file)


def test_a_folder_that_cannot_be_written_costs_only_the_time(trials, nightly):
    nightly.setenv("TORCHINDUCTOR_CACHE_DIR", f"{os.devnull}/cache")
    assert [verdicts._find(), verdicts._find(), trials] == [(None, None), (None, None), [1, 1]]


def test_ranks_that_start_together_share_one_trial(trials, nightly):
    nightly.setattr(verdicts, "_key", lambda _: "key")
    nightly.setattr(verdicts, "_run_trial", lambda: time.sleep(0.3) or trials.append(1))
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        found = set(pool.map(lambda _: verdicts._find(), range(8)))
    assert ([it.problem for it in found], trials) == ([None], [1])


def test_ranks_do_not_queue_for_a_trial_that_never_finishes(nightly):
    runs, together = [], threading.Barrier(3, timeout=30)

    def fail():
        runs.append(1)
        time.sleep(0.5) if len(runs) == 1 else together.wait()
        raise verdicts._UnfinishedError

    nightly.setattr(verdicts, "_key", lambda _: "key")
    nightly.setattr(verdicts, "_run_trial", fail)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        ranks = [pool.submit(verdicts._find) for _ in range(4)]
    assert {type(it.exception()) for it in ranks} == {verdicts._UnfinishedError}


def test_the_verdict_goes_by_content(nightly, tmp_path):
    names = ["lib/libtorch_python.so", "lib/libc10.so", "lib/libtorch_cpu.so", "_dynamo/variables/base.py"]
    files = [*(tmp_path / "torch" / it for it in names), tmp_path / "tripguard" / "module.py"]
    for it in files:
        it.parent.mkdir(parents=True, exist_ok=True)
        it.write_text("a")
    nightly.setattr(verdicts, "_PACKAGE", files[-1].parent)
    keys = [verdicts._key(tmp_path / "torch")]
    for it in files:
        it.write_text("b")
        keys.append(verdicts._key(tmp_path / "torch"))
    assert len(set(keys)) == len(files) + 1
    assert verdicts._key((tmp_path / "torch").rename(tmp_path / "moved")) == keys[-1]


def test_the_trial_sees_each_kind_of_guard_pass_and_fail(stock):
    seen = collections.defaultdict(set)
    for case, shown, stocks, ours in guards.answers():
        assert ours == {stocks}, (case.method, shown)
        seen[case.method].add(stocks)
    on_the_way = {None, "", "framelocals_manager", "indexed_manager"}
    methods = set(map(name_of, builder.BUILDER_METHODS)) - on_the_way
    assert {it for it in methods if seen[it] != {True, False}} == set()


@pytest.mark.parametrize(
    ("method", "altered"),
    [
        (
            "add_tensor_match_guard",
            lambda call: lambda *a, **k: call(*a[:3], [None] * len(a[3]), *a[4:], **k),
        ),
        ("add_dict_contains_guard", lambda call: lambda *a, **k: call(a[0], True, *a[2:], **k)),
        ("getattr_manager", lambda _: lambda *a, **k: WITHOUT_HOOKS(*a, **k)),
    ],
)
def test_the_trial_notices_a_guard_with_another_meaning(stock, method, altered):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GuardManager, method, altered(getattr(GuardManager, method)))
        found = next(guards.disagreements(), "")
        tripguard.disable()
    assert method in found


def test_the_trial_notices_calls_that_run_another_graph(stock):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GuardManager, "add_equals_match_guard", lambda *args, **kwargs: None)
        found = next(calls.disagreements(), "")
        tripguard.disable()
    assert "in the program 'arguments'" in found
