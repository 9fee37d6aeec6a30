"""The user's program: its arguments on our command line, and running it in an interpreter of its own."""

import argparse
import importlib.machinery
import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig

from tripguard._cli.job import Job


class UsageError(Exception):
    """A bad command line. It is printed as one line, before any work starts."""


def _has_module(name: str) -> bool:
    """Imports nothing, not even the packages on the way."""
    first, *rest = name.split(".")
    if not all((first, *rest)):
        return False
    find = importlib.machinery.PathFinder.find_spec
    spec = find(first, [os.getcwd()]) or importlib.util.find_spec(first)
    for part in rest:
        spec = spec and find(part, list(spec.submodule_search_locations or ()))
    return spec is not None


def _installed_script(name: str) -> str | None:
    """The path of an installed Python script, such as torchrun."""
    folders = os.pathsep.join((sysconfig.get_path("scripts"), os.environ.get("PATH", "")))
    if os.sep in name or (path := shutil.which(name, path=folders)) is None:
        return None
    with open(path, "rb") as file:
        return path if re.match(rb"#!.*(\n.*)?python", file.read(1024)) else None


def _interpreter_options() -> list[str]:
    """The options that our own interpreter got, as in `python -u -X faulthandler -m tripguard ...`."""
    options = sys.orig_argv[1 : max(len(sys.orig_argv) - len(sys.argv), 1)]
    if options and re.fullmatch(r"-[A-Za-z]*[mc]", options[-1]):
        options[-1] = options[-1][:-1]
    return [option for option in options if option != "-"]


def command(options: argparse.Namespace) -> list[str]:
    """The arguments with which Python runs the user's program."""
    words: list[str] = options.program[options.program[:1] == ["--"] :]
    if not words:
        raise UsageError("name a script, or a module with -m")
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise UsageError("Python's options -E, -I and -S would keep Tripguard out of the program")
    target, *arguments = words
    if options.is_module:
        if not _has_module(target):
            raise UsageError(f"no module named {target!r}")
        return ["-m", *words]
    script = target if os.path.exists(target) else _installed_script(target)
    if script is None:
        raise UsageError(f"no such script: {target!r}")
    if os.path.isdir(script) and not os.path.isfile(os.path.join(script, "__main__.py")):
        raise UsageError(f"{target!r} is a folder with no __main__.py")
    if not os.access(script, os.R_OK):
        raise UsageError(f"cannot read {target!r}")
    return [os.path.join(os.curdir, script) if script.startswith("-") else script, *arguments]


def _python(words: list[str]) -> list[str]:
    if importlib.util.find_spec("torch") is None:
        raise UsageError("it needs PyTorch: install it with `pip install torch`")
    return [sys.executable, *_interpreter_options(), *words]


def become(words: list[str], job: Job) -> int:
    """Replace this process, so that the program's signals, tracebacks and exit code are all its own."""
    os.execve(sys.executable, _python(words), job.environment())


def _next_signal(numbers: set[signal.Signals]) -> tuple[int, bool]:
    """The signal, and whether it came from the terminal, which sends it to the program too."""
    if hasattr(signal, "sigwaitinfo"):
        received = signal.sigwaitinfo(numbers)
        return received.si_signo, received.si_code > 0
    number = signal.sigwait(numbers)
    return number, number in (signal.SIGINT, signal.SIGQUIT)


def supervise(words: list[str], job: Job) -> int:
    """Run the program to its end, passing signals on. Return its exit code, as a shell would give it."""
    passed_on = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
    python = _python(words)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {*passed_on, signal.SIGCHLD})
    try:
        child = subprocess.Popen(
            python,
            env=job.environment(),
            close_fds=False,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, before),
        )
        while child.poll() is None:
            number, from_terminal = _next_signal({*passed_on, signal.SIGCHLD})
            if number in passed_on and not from_terminal:
                child.send_signal(number)
        while pending := signal.sigpending() & passed_on:
            signal.sigwait(pending)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode
