"""`tripguard profile`, `tripguard audit`, and the pytest option."""

import html
import json
import signal

import pytest

from tripguard import _core

JOB = """
    import multiprocessing, os, sys, time, torch

    def work(rank=None):
        if rank is not None:
            os.environ["RANK"] = str(rank)
        layer = torch.nn.Linear(2, 2)
        step = torch.compile(lambda x: layer(x), backend="eager")
        for number in range(10):
            if number == 6 and "hook" in sys.argv and rank != 0:
                layer.register_forward_hook(lambda *_: torch.zeros(2))
            step(torch.ones(2))

    if "fork" in sys.argv:
        import torch._dynamo
        for rank in range(2):
            child = multiprocessing.get_context("fork").Process(target=work, args=(rank,))
            child.start()
            child.join()
    else:
        work()
        idle = multiprocessing.get_context("fork").Process(target=int)
        idle.start()
        idle.join()
    print("done", flush=True)
    if "raise" in sys.argv:
        raise ValueError("the job's own")
    if "wait" in sys.argv:
        time.sleep(300)
"""


def read(shell, name):
    return json.loads((shell.folder / name).read_text())


def test_a_profile_is_written_when_the_script_raises(shell):
    shell.write("job.py", JOB)
    done = shell.tripguard("profile", "--json", "out.json", "--html", "out.html", "job.py", "hook", "raise")
    assert (done.returncode, done.stdout) == (1, "done\n")
    assert "ValueError: the job's own" in done.stderr
    assert "layer._forward_hooks: 0 hooks -> 1 hook" in done.stderr
    report = read(shell, "out.json")
    assert (report["version"], report["exit_code"], report["rank"]) == (1, 1, None)
    assert [(it["calls"], it["recompiles"]) for it in report["functions"]] == [(10, 1)]
    assert "layer._forward_hooks" in (shell.folder / "out.html").read_text()


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_a_profile_is_written_when_the_script_is_interrupted(shell, number):
    shell.write(
        "job.py", "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\nimport work"
    )
    shell.write("work.py", JOB)
    with shell.start("-m", "tripguard", "profile", "--json", "out.json", "job.py", "wait") as process:
        assert process.stdout.readline() == "done\n"
        process.send_signal(number)
        process.communicate(timeout=200)
    assert process.returncode == 128 + number
    assert [it["calls"] for it in read(shell, "out.json")["functions"]] == [10]


def test_a_program_that_compiles_nothing_still_gets_a_report(shell):
    shell.write("job.py", "raise SystemExit(4)")
    done = shell.tripguard("profile", "--json", "out.json", "--html", "out.html", "job.py", RANK="3")
    assert done.returncode == 4
    assert read(shell, "out.rank3.json")["functions"] == []
    assert "no compiled function" in (shell.folder / "out.rank3.html").read_text()
    assert "nothing was audited" in shell.tripguard("audit", "job.py").stderr


def test_an_audit_fails_if_any_rank_is_stale(shell):
    shell.write("job.py", JOB)
    done = shell.tripguard("audit", "--json", "out.json", "job.py", "hook", "fork")
    assert done.returncode == 1
    assert [read(shell, f"out.rank{rank}.json")["stale_calls"] for rank in range(2)] == [0, 4]
    assert "rank 1: stock PyTorch would have run stale code on 4 calls" in done.stderr
    assert "layer._forward_hooks: 0 hooks -> 1 hook" in done.stderr
    assert "called at job.py:12 in work: step(torch.ones(2))" in done.stderr
    assert ("changed at job.py:11" in done.stderr) == _core.can_watch_dicts()


def test_an_audit_is_silent_on_a_job_with_no_change(shell):
    shell.write("job.py", JOB)
    done = shell.tripguard("audit", "job.py", PYTHONWARNINGS="ignore")
    assert (done.returncode, done.stdout, done.stderr) == (0, "done\n", "")


LOADING = """
    import sys, torch

    def stale(calls):
        layer = torch.nn.Linear(2, 2)
        step = torch.compile(lambda x: layer(x), backend="eager")
        step(torch.ones(2))
        layer.register_forward_hook(lambda *_: None)
        for _ in range(calls):
            step(torch.ones(2))
        return step

    step = stale(3)

    class Data(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return step(torch.ones(2)).detach() if "in-workers" in sys.argv else index

    for epoch in range(3):
        list(torch.utils.data.DataLoader(Data(), num_workers=2, multiprocessing_context="fork"))
"""


@pytest.mark.parametrize(("where", "stale_calls"), [("in-parent", [3]), ("in-workers", [3, 12])])
def test_a_data_loaders_workers_add_only_their_own_findings(shell, where, stale_calls):
    shell.write("job.py", LOADING)
    done = shell.tripguard("audit", "--json", "out.json", "job.py", where)
    assert [it.name for it in shell.folder.glob("*.json")] == ["out.json"]
    assert [it["calls"] for it in read(shell, "out.json")["findings"]] == stale_calls
    assert (done.returncode, done.stderr.count("0 hooks -> 1 hook")) == (1, len(stale_calls))


def test_a_data_loaders_workers_add_only_their_own_calls(shell):
    shell.write("job.py", LOADING)
    done = shell.tripguard("profile", "--json", "out.json", "job.py", "in-workers")
    assert done.stderr.count("Tripguard profile") == 1
    assert [(it["calls"], it["entries"]) for it in read(shell, "out.json")["functions"]] == [(16, 2)]


def test_the_file_that_was_asked_for_is_written_beside_those_of_other_processes(shell):
    shell.write("job.py", JOB.replace("target=int", "target=work"))
    shell.tripguard("profile", "--json", "out.json", "job.py")
    assert len(list(shell.folder.glob("out.pid*.json"))) == 2
    assert [it["calls"] for it in read(shell, "out.json")["functions"]] == [10]


def test_an_audit_names_what_pytorch_precompiles(shell):
    job = """
        import torch

        def step(x):
            return x + 1

        torch.compile(step, backend="eager")(torch.ones(2))
    """
    shell.write("job.py", job)
    settings = {"TORCH_CACHING_PRECOMPILE": "1", "TORCHINDUCTOR_CACHE_DIR": str(shell.folder / "cache")}
    for _ in ("saved", "loaded"):
        done = shell.tripguard("audit", "job.py", **settings)
        assert "could not audit step" in done.stderr
        assert done.stderr.count("TripguardWarning") == 1


def test_reports_say_what_the_cache_on_disk_did(shell):
    if pytest.importorskip("torch").__version__ < "2.14":
        pytest.skip("the cache needs PyTorch 2.14")
    job = """
        import sys, torch, tripguard

        NAME = sys.argv[1]

        def steady(x):
            return x + 1

        def changing(x):
            return x * len(NAME)

        def unsaveable(x):
            return x - 1

        options = {"guard_filter_fn": lambda entries: [True] * len(entries)}
        for function in (steady, changing, unsaveable):
            chosen = options if function is unsaveable else None
            step = torch.compile(function, backend="eager", options=chosen)
            step(torch.ones(2)), step(torch.ones(2))
        print(tripguard.explain(), len(tripguard.explain()), tripguard.stats().recompiles)
    """
    shell.write("job.py", job)
    for name in ("a", "bb"):
        options = "--json", "out.json", "--html", "out.html"
        done = shell.tripguard(
            "profile", *options, "job.py", name, TRIPGUARD_CACHE=str(shell.folder / "cache")
        )
    assert done.stdout.endswith(" 0 0\n")
    page = html.unescape((shell.folder / "out.html").read_text())
    for text in (done.stdout, done.stderr, page, (shell.folder / "out.json").read_text()):
        assert "No saved entry fitted: NAME has changed" in text
        assert "could not be saved: guard_filter_fn drops" in text
    (steady,) = (it for it in read(shell, "out.json")["functions"] if it["name"] == "steady")
    assert (steady["calls"], steady["compiles"], len(steady["loads"])) == (2, [], 1)
    assert steady["compile_phases"]["loading"] == pytest.approx(steady["compile_seconds"], rel=0.01)


def run_pytest(shell, *options):
    command = ["-m", "pytest", "-p", "tripguard._pytest", "-q", "--strict-markers", *options]
    return shell.python(*command, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def test_the_pytest_option_fails_the_tests_that_recompile(shell):
    suite = """
        import pytest, torch

        step = torch.compile(lambda x: x + 1, backend="eager")

        def test_steady():
            step(torch.ones(2))
            step(torch.ones(2))

        def test_recompiles():
            step(torch.ones(2).int())

        @pytest.mark.allow_recompiles
        def test_allowed():
            step(torch.ones(2).double())
    """
    shell.write("test_suite.py", suite)
    output = run_pytest(shell, "--no-recompiles").stdout
    assert "1 failed, 2 passed" in output
    assert "FAILED test_suite.py::test_recompiles" in output
    assert "x.dtype: torch.float32 -> torch.int32" in output


def test_the_pytest_plugin_is_idle_without_its_option(shell):
    suite = """
        import sys, pytest

        @pytest.mark.allow_recompiles
        def test_light():
            assert not {"torch", "rich", "jinja2"} & set(sys.modules)
    """
    shell.write("test_suite.py", suite)
    assert "1 passed" in run_pytest(shell).stdout
