"""`tripguard run`, and switching Tripguard on and off from outside."""

import pathlib
import tomllib

import pytest

SELF_PORTRAIT = """
    import sys
    print(__name__, __file__, __spec__ and __spec__.name, sys.argv, sys.path, sys.flags.optimize)
    print([name for name in ("torch", "tripguard") if name in sys.modules])
    raise SystemExit(7)
"""

WORKERS = """
    import multiprocessing, os

    def work(name):
        import torch, tripguard
        layer = torch.nn.Linear(2, 2)
        step = torch.compile(lambda x: layer(x), backend="eager")
        step(torch.ones(2))
        layer.register_forward_hook(lambda *_: torch.zeros(2))
        verdict = "stale" if step(torch.ones(2)).any() else "fresh"
        os.write(1, f"{name} {verdict} {tripguard.stats().entries}\\n".encode())

    if __name__ == "__main__":
        if "RANK" in os.environ:
            work("rank" + os.environ["RANK"])
        elif "SPAWN" in os.environ:
            child = multiprocessing.get_context("spawn").Process(target=work, args=("spawned",))
            child.start()
            child.join()
        else:
            work("main")
"""


@pytest.mark.parametrize("target", [["show.py"], ["-m", "show"], ["-m", "package.show"], ["package"]])
def test_the_program_sees_what_it_would_under_python(shell, target):
    for name in ("show.py", "package/show.py", "package/__main__.py"):
        shell.write(name, SELF_PORTRAIT)
    words = [*target, "--no-strict", "-m", "--", "a b", "--h", "-h"]
    plain, ours = shell.python("-O", *words), shell.python("-O", "-m", "tripguard", "run", *words)
    assert plain.returncode == 7
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, plain.stdout, "")


def test_a_traceback_has_none_of_our_frames(shell):
    shell.write("fail.py", "raise ValueError('no')")
    ours = shell.tripguard("run", "fail.py")
    assert (ours.returncode, ours.stderr) == (1, shell.python("fail.py").stderr)


def test_the_users_own_sitecustomize_still_runs(shell):
    shell.write("site/sitecustomize.py", "MARK = 'mine'")
    shell.write("show.py", "import sys; print(sys.modules['sitecustomize'].MARK)")
    path = f"{shell.folder / 'site'}:{shell.environment['PYTHONPATH']}"
    assert shell.tripguard("run", "show.py", PYTHONPATH=path).stdout == "mine\n"


NIGHTLY = """
    import torch, tripguard
    torch.__version__ = type(torch.__version__)("2.17.0.dev20270101")
    step = torch.compile(lambda x: x + 1, backend="eager")
    for _ in range(3):
        step(torch.ones(2))
    print("checked" if tripguard.stats().checks else "unchecked")
"""


@pytest.mark.slow
def test_a_nightly_keeps_the_engine_with_a_cache(shell):
    shell.write("job.py", NIGHTLY)
    done = shell.tripguard("run", "--cache", "saved", "job.py", TORCHINDUCTOR_CACHE_DIR=f"{shell.folder}/own")
    assert done.stdout == "checked\n", done.stderr


@pytest.mark.parametrize("words", [["clear", ""], ["copy", ".", ""], ["info", "~nobody-has-this-name/x"]])
def test_a_cache_with_a_bad_name_is_refused(shell, words):
    done = shell.tripguard("cache", *words)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)


def test_a_spawned_worker_is_reached(shell):
    shell.write("job.py", WORKERS)
    done = shell.tripguard("run", "job.py", SPAWN="1")
    assert done.stdout == "spawned fresh 2\n", done.stderr


@pytest.mark.slow
def test_torchruns_workers_are_reached(shell):
    shell.write("job.py", WORKERS)
    launch = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    done = shell.tripguard("run", "torchrun", *launch, "job.py")
    assert sorted(done.stdout.splitlines()) == ["rank0 fresh 2", "rank1 fresh 2"], done.stderr


def test_the_disable_variable_leaves_stock_in_charge(shell):
    shell.write("job.py", WORKERS)
    done = shell.tripguard("run", "job.py", TRIPGUARD_DISABLE="1")
    assert done.stdout == "main stale 0\n", done.stderr


def test_a_disabled_enable_imports_nothing_and_breaks_nothing(shell):
    code = """
import sys, tripguard
tripguard.enable()
with tripguard.no_recompiles():
    print(len(tripguard.explain()), {"torch", "rich", "jinja2", "pytest"} & set(sys.modules))
"""
    assert shell.python("-c", code, TRIPGUARD_DISABLE="1").stdout == "0 set()\n"


def test_enable_without_pytorch_says_what_to_install(shell):
    done = shell.python(
        "-S", "-c", "import sys; sys.modules['torch'] = None; import tripguard; tripguard.enable()"
    )
    assert done.stderr.splitlines()[-1].endswith("needs PyTorch: install it with `pip install torch`")


def test_the_entry_point_runs_a_program(shell):
    project = tomllib.loads((pathlib.Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    module, function = project["scripts"]["tripguard"].split(":")
    shell.write("bin/tripguard", f"import sys; from {module} import {function}; sys.exit({function}())")
    shell.write("show.py", "import sys; print(sys.argv); sys.exit(3)")
    done = shell.python("bin/tripguard", "run", "show.py", "a")
    assert (done.returncode, done.stdout) == (3, "['show.py', 'a']\n")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["run"], "name a script"),
        (["run", "absent.py"], "no such script: 'absent.py'"),
        (["run", "-m", "json.absent"], "no module named 'json.absent'"),
        (["run", "."], "no __main__.py"),
        (["audit", "absent.py"], "no such script"),
        (["profile", "--json", "out.json", "absent.py"], "no such script"),
        (
            ["profile", "--json", "out.json", "--html", "absent/out.html", "job.py"],
            "cannot write 'absent/out.html'",
        ),
        (["profile", "--json", ".", "job.py"], "cannot write '.'"),
        (["profile", "--json", "job.py", "job.py"], "it is the script"),
        (["profile", "--json", "out", "--html", "out", "job.py"], "it is the other report"),
        (["audit", "--json", "absent/out.json", "job.py"], "cannot write"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(shell, words, message):
    shell.write("job.py", "print('ran')")
    done = shell.tripguard(*words)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, done.stdout) == (2, "")
    assert message in line
    assert [path.name for path in shell.folder.iterdir()] == ["job.py"]
