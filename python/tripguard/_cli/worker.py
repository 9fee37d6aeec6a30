"""One process of a job: it enables Tripguard, and leaves its report where the command line will look."""

import atexit
import contextlib
import functools
import json
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from typing import Any

import torch

import tripguard
from tripguard._cli.job import Job, rank_from_environment
from tripguard._dynamo.hooks import captures, manifest
from tripguard._dynamo.hooks.patches import Patches, target_of
from tripguard._dynamo.hooks.rows import RELEASES, Hook

# The report is also saved early, in case the process is killed. That may take 1/20 of its time.
_PATIENCE = 20

_lock = threading.RLock()
_waiting: list[Job] = []


@functools.cache
def _wait() -> None:
    _waiting.append(Job.of_this_process())


def _start_at(place: Hook) -> None:
    _wait()
    patches = Patches("startup")

    def starting(original: Any) -> Any:
        def initialise(*arguments: Any, **keywords: Any) -> Any:
            start()
            if target_of(place) is initialise:
                patches.undo()
            return original(*arguments, **keywords)

        return initialise

    if problem := place.problem(RELEASES[-1], trusting=True):
        print(f"tripguard: this program runs without Tripguard: {problem}", file=sys.stderr)
    else:
        patches.wrap(place, starting)


def start_at_first_compile() -> None:
    """Enable Tripguard later: Dynamo is only half imported now, and many processes never compile."""
    _start_at(manifest.CONTEXT_MADE)
    if os.environ.get("TRIPGUARD_CACHE"):  # a little earlier, in time to spare the import of Inductor
        _start_at(manifest.BACKEND_CHOSEN)


def start_at_first_graph() -> None:
    """A program that captures CUDA graphs may never compile."""
    _start_at(captures.GRAPH_MADE)


def start() -> None:
    with _lock:
        if not _waiting:
            return
        job = _waiting.pop()
        # A program that has called enable() itself keeps its settings.
        if "tripguard._plugin" not in sys.modules:
            tripguard.enable(strict=job.strict, trace_changes=job.trace_changes and job.task == "run")
        if job.task != "run" and "tripguard._plugin" in sys.modules:
            _Reporter(job).start()


def _owner_of_data_loader() -> int | None:
    """The process that this one loads data for, if it is a worker of a `DataLoader`."""
    from torch.utils import data

    parent = multiprocessing.parent_process()
    # From PyTorch 2.16, `get_worker_info()` gives None again before the process ends.
    target = getattr(multiprocessing.current_process(), "_target", None)
    runs_the_loop = getattr(target, "__module__", None) == data.get_worker_info.__module__
    return parent.pid if parent and (runs_the_loop or data.get_worker_info()) else None


class _Reporter:
    def __init__(self, job: Job) -> None:
        from tripguard._collectors import auditing, profiling

        self._job = job
        self._rank: int | None = None
        self._next_save = 0.0
        self._began = time.time()
        self._was_forked = False
        self._is_finished = False
        self._observer = (
            auditing.Auditor(self._on_news)
            if job.task == "audit"
            else profiling.Profiler(job.began, self._on_news)
        )

    def start(self) -> None:
        from tripguard._collectors import observers, writers

        writers.set_wanted("job", self._job.trace_changes)
        observers.add(self._observer)
        atexit.register(self._finish)
        os.register_at_fork(after_in_child=self._on_fork)
        # A process that multiprocessing has forked runs no atexit function.
        self._finish_with_multiprocessing()
        multiprocessing.util.register_after_fork(self, _Reporter._finish_with_multiprocessing)
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            with contextlib.suppress(ValueError):  # not the main thread
                signal.signal(signal.SIGTERM, self._on_termination)

    def _finish_with_multiprocessing(self) -> None:
        if multiprocessing.parent_process() is not None:
            multiprocessing.util.Finalize(None, self._finish, exitpriority=0)

    def _on_fork(self) -> None:
        self._began, self._was_forked = time.time(), True
        self._observer.forked()

    def _on_termination(self, number: int, _frame: object) -> None:
        try:
            self._finish()
        finally:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def _on_news(self) -> None:
        self._note_rank()
        if (began := time.monotonic()) >= self._next_save or self._job.task == "audit":
            self._save()
            self._next_save = began + _PATIENCE * (time.monotonic() - began)

    def _note_rank(self) -> None:
        """The process group is often gone by the time that the process ends."""
        distributed: Any = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            self._rank = distributed.get_rank()
        elif self._rank is None:
            self._rank = rank_from_environment()

    def _finish(self) -> None:
        from tripguard._collectors import observers

        if self._is_finished:
            return
        self._note_rank()
        save = torch.compiler.disable(self._save)  # a signal may come in the middle of a compiled call
        try:
            save()
        except KeyboardInterrupt:  # a second Ctrl-C came while saving
            save()
        self._is_finished = True
        observers.observers.remove(self._observer)

    def _save(self) -> None:
        process: dict[str, Any] = {"torch": str(torch.__version__), "rank": self._rank, "pid": os.getpid()}
        process |= {"began": self._began, "works_for": _owner_of_data_loader()}
        report = self._observer.report()
        if self._was_forked and not any(report.values()):  # it has run no compiled code
            return
        text = json.dumps(process | report)
        path = os.path.join(self._job.folder, str(os.getpid()))
        # The folder is gone if this process has outlived the program.
        with _lock, contextlib.suppress(FileNotFoundError):
            with open(path, "w", encoding="ascii") as file:
                file.write(text)
            os.replace(path, f"{path}.json")
