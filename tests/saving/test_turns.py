"""Processes that miss together make one compile, and no waiter is stuck with a compiler that is."""

import logging
import multiprocessing
import os
import signal
import sys
import time

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist

from tripguard._dynamo.saving import events, remarks, turns

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")


class Ranks:
    """Forked processes. The first is in its compile before the others start."""

    def __init__(self, job):
        self.job, self.processes = job, []
        self.has_begun, self.waiters, self.results = FORK.Event(), FORK.Semaphore(0), FORK.SimpleQueue()

    def _run(self, in_the_compile, before):
        class Listener(logging.Handler):
            def emit(_, record):
                if "waiting" in record.getMessage():
                    self.waiters.release()

        events.log.setLevel(logging.INFO)
        events.log.addHandler(Listener())
        before()
        module = self.job.start("target = lambda x: x + 1")
        if in_the_compile:
            begin = lambda _: (self.has_begun.set(), in_the_compile())  # noqa: E731
            torch._dynamo.callback_handler.register_start_callback(begin)
        assert torch.compile(module.target, backend="eager")(torch.ones(1)) == 2
        self.results.put(self.job.traced)

    def start(self, in_the_compile=None, before=bool):
        self.processes.append(process := FORK.Process(target=self._run, args=(in_the_compile, before)))
        process.start()
        return process

    def others(self, count):
        assert self.has_begun.wait(60)
        for process in [self.start() for _ in range(count)]:
            process.join(60)
            assert process.exitcode == 0

    def traces(self, count):
        return sorted(self.results.get() for _ in range(count))

    def await_waiters(self, count):
        assert all(self.waiters.acquire(timeout=60) for _ in range(count))


@pytest.fixture
def ranks(job):
    job.run("target = torch.sin", "eager")  # so that each child need not import what this has
    yield (made := Ranks(job))
    for process in made.processes:
        process.kill()
        process.join()


def test_one_compiles_and_the_others_load(ranks):
    ranks.start(lambda: ranks.await_waiters(3))
    ranks.others(3)
    assert ranks.traces(4) == [0, 0, 0, 1]


def test_one_waiter_takes_over_from_a_compiler_that_dies(job, ranks):
    ranks.start(lambda: (ranks.await_waiters(3), os.kill(os.getpid(), signal.SIGKILL)))
    ranks.others(3)
    assert ranks.traces(3) == [0, 0, 1] and not any(job.folder.glob("*.lock"))


def test_nobody_waits_for_an_entry_that_could_not_be_saved_before(job, monkeypatch):
    source = "def target(x):\n    return x + (id(target) % 1 if USES_AN_ADDRESS else 1)\nUSES_AN_ADDRESS = {}"
    monkeypatch.setattr(turns.Turn, "take", lambda *_, asked=(asked := []): asked.append(None) or "alone")
    for uses_an_address, turns_so_far in ((True, 1), (True, 1), (False, 1), (0, 2)):
        remarks._made_here.clear()
        assert job.run(source.format(uses_an_address), "eager").traced == 1 and len(asked) == turns_so_far


def spin():
    while True:
        sum(range(1000)), sum(range(1000))


@pytest.mark.parametrize("how", ["stopped", "asleep", "busy"])
def test_a_waiter_leaves_a_compiler_that_takes_too_long(ranks, monkeypatch, how):
    if how == "busy":
        monkeypatch.setenv("TRIPGUARD_CACHE_WAIT", "0.5")
    else:
        monkeypatch.setattr(turns, "_STALLED_AFTER", 1)
    stop = lambda: os.kill(os.getpid(), signal.SIGSTOP)  # noqa: E731
    ranks.start({"stopped": stop, "asleep": lambda: time.sleep(600), "busy": spin}[how])
    ranks.others(1)
    assert ranks.traces(1) == [1]


def test_a_collective_inside_a_compile_ends_the_wait(ranks, tmp_path, monkeypatch):
    def join(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=2, rank=rank)
        assert rank == 0 or ranks.has_begun.wait(60)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setattr(turns, "_STALLED_AFTER", 600)
    ranks.start(lambda: (ranks.await_waiters(1), dist.barrier()), lambda: join(0))
    ranks.start(dist.barrier, lambda: join(1))
    for process in ranks.processes:
        process.join(60)
        assert process.exitcode == 0
    assert ranks.traces(2) == [1, 1]
