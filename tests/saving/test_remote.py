"""Remote stores and signatures. `test_s3.py` has a real server."""

import logging
import os
import pickle
import threading
import time
import uuid
import warnings
from pathlib import Path

import pytest

fsspec = pytest.importorskip("fsspec")

from fsspec.implementations.local import LocalFileSystem

import tripguard
from tripguard._cli import main
from tripguard._dynamo import saving
from tripguard._dynamo.saving import archives, folder

from .test_folder import OTHER, PLAIN, flip_a_byte, warnings_of


class Faulty(LocalFileSystem):
    """A store whose methods first call what `faults` has under their names."""

    protocol, cachable, faults = "faulty", False, {}

    @classmethod
    def _strip_protocol(cls, path):
        return str(path).removeprefix("faulty://")

    def __getattribute__(self, name):
        Faulty.faults.get(name, bool)()
        return super().__getattribute__(name)


fsspec.register_implementation("faulty", Faulty, clobber=True)


def finish_uploads():
    saving.visit.args[0].folder.link.finish()


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def machine(job, store, tmp_path, monkeypatch):
    """Runs a program with the store, and with a local folder that is new unless it is named."""

    def run(source=PLAIN, local=None, waits=True, **settings):
        monkeypatch.setenv("TRIPGUARD_CACHE_LOCAL", str(tmp_path / (local or uuid.uuid4().hex)))
        job.run(source, **{"cache": f"faulty://{store}", **settings})
        if waits:
            finish_uploads()
        return job

    monkeypatch.setenv("TRIPGUARD_CACHE_KEY", "one secret")
    monkeypatch.setattr(Faulty, "faults", {})
    return run


def files(path, kind):
    return [path / it.name for it in folder.Folder(path).files() if it.kind == kind]


@pytest.mark.parametrize("url", ["memory://fleet-{name}", "file://{store}"])
def test_a_new_machine_starts_from_the_store(machine, store, url):
    url = url.format(name=uuid.uuid4().hex, store=store)
    assert machine(cache=url).traced == 1
    assert machine(cache=url, frozen=True).loaded_entries == 1


def test_a_store_needs_a_key_and_a_driver(job, monkeypatch, capsys):
    monkeypatch.delenv("TRIPGUARD_CACHE_KEY", raising=False)
    with pytest.raises(ValueError, match=r"memory://host/x needs a key.*TRIPGUARD_CACHE_KEY"):
        tripguard.enable(cache="memory://user:password@host/x")
    for words in (["run", "--cache", "memory://x", "-m", "this"], ["cache", "info", "memory://x"]):
        assert main(words) == 2 and "TRIPGUARD_CACHE_KEY" in capsys.readouterr().err
    monkeypatch.setenv("TRIPGUARD_CACHE_KEY", "one secret")
    with pytest.raises(ValueError, match=r"cannot be opened.*unheard-of"):
        tripguard.enable(cache="unheard-of://x")


def resealed(key):
    return lambda it: it.write_bytes(archives.signed(it.read_bytes(), key))


HARM = {
    "a flipped bit": ("entry", flip_a_byte),
    "cut short": ("entry", lambda it: it.write_bytes(it.read_bytes()[:-1])),
    "no signature": ("entry", resealed(None)),
    "another key": ("entry", resealed(b"another")),
    "a flipped bit in a blob": ("blob", flip_a_byte),
    "a missing blob": ("blob", os.unlink),
}
WITH_BLOBS = "target = nn.Linear(4, 4)"  # the backward graph is one


@pytest.mark.parametrize("name", HARM)
def test_what_the_key_does_not_vouch_for_is_never_unpickled(job, machine, store, monkeypatch, name):
    kind, harm = HARM[name]
    machine(WITH_BLOBS)
    harm(files(store, kind)[0])
    with monkeypatch.context() as patch, pytest.raises(tripguard.FrozenError, match="could not be loaded"):
        if kind == "entry":
            patch.setattr(saving.reading.Reader, "read", lambda *_: pytest.fail("it was read"))
            patch.setattr(pickle, "loads", lambda *_: pytest.fail("it was read"))
        machine(WITH_BLOBS, frozen=True)
    assert len(warnings_of(lambda: machine(WITH_BLOBS))) == 1 and job.traced == 1
    assert warnings_of(lambda: machine(WITH_BLOBS)) == [] and job.traced == 0


def test_a_damaged_index_costs_no_trace(machine, store):
    machine()
    flip_a_byte(*files(store, "index"))
    assert machine().traced == 0


def test_a_job_with_the_wrong_key_spoils_nothing(job, machine, monkeypatch):
    machine()
    with monkeypatch.context() as patch:
        patch.setenv("TRIPGUARD_CACHE_KEY", "another")
        assert "TRIPGUARD_CACHE_KEY" in warnings_of(machine)[0] and job.traced == 1
    assert warnings_of(machine) == [] and job.traced == 0


def test_a_read_only_job_uploads_nothing(machine, store):
    assert machine(local="here", read_only=True).traced == 1 and not store.exists()
    assert machine(local="here", read_only=True).traced == 0 and not store.exists()
    machine(local="here")  # what an earlier job has not uploaded, a later one does
    assert machine().traced == 0


def refuse():
    raise OSError("no space left")


@pytest.mark.parametrize("method", ["ls", "cat_file", "pipe_file"])
@pytest.mark.parametrize("fault", ["fails", "hangs"])
def test_a_failing_store_costs_one_warning(job, machine, monkeypatch, method, fault):
    machine()
    monkeypatch.setenv("TRIPGUARD_CACHE_TIMEOUT", "0.1")
    released, calls = threading.Event(), []
    Faulty.faults[method] = lambda: (calls.append(None), refuse() if fault == "fails" else released.wait())
    two = "def target(x):\n    x = x.cos()\n    torch._dynamo.graph_break()\n    return x.sin()"
    source = PLAIN if method == "cat_file" else two
    try:
        (warning,) = warnings_of(lambda: machine(source, local="here"))
    finally:
        released.set()
    assert "faulty://" in warning and job.traced and job.saved_entries == job.traced and len(calls) == 1
    assert machine(source, local="here", read_only=True, waits=False).traced == 0


@pytest.mark.parametrize(
    "url",
    [
        "faulty://me:hunter2@host/x",
        "faulty://me:hunter2/more@host/x",
        "faulty://me:hunter2?more@host/x",
        "faulty://hunter2@host/x",
        "faulty://host/x?token=hunter2",
    ],
)
def test_no_message_has_the_password_of_a_store(job, machine, url, caplog, capsys):
    def complain():
        raise OSError(f"{url.partition('://')[2]}/blobs refuses 'hunter2'")

    Faulty.faults["ls"] = complain
    with caplog.at_level(logging.DEBUG, "tripguard"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with pytest.raises(tripguard.FrozenError, match=r"the store faulty://host/x cannot be read") as error:
            machine(cache=url, frozen=True)
    assert main(["cache", "info", url]) == 2
    said = [*(str(it.message) for it in caught), caplog.text, str(error.value), *capsys.readouterr()]
    assert "refuses" in said[0] and "hunter2" not in "".join(said)


def test_a_process_that_can_start_no_thread_goes_on(job, machine, monkeypatch):
    def refuse_a_thread(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse_a_thread)
    assert "new thread" in warnings_of(lambda: machine(local="here"))[0] and job.saved_entries == 1
    assert machine(local="here").traced == 0


def test_a_mounted_store_never_shows_half_a_file(machine, store, monkeypatch):
    def write_half(_, path, data):
        Path(path).write_bytes(data[: len(data) // 2])
        refuse()

    monkeypatch.setattr(Faulty, "pipe_file", write_half)
    assert len(warnings_of(machine)) == 1
    assert {it.kind for it in folder.Folder(store).files()} == {"draft"}


def test_a_volume_that_has_one_mode_for_all_files_is_written_to(job, monkeypatch):
    def deny(*_, **__):
        raise PermissionError("not permitted")

    for name in ("chmod", "fchmod"):
        monkeypatch.setattr(os, name, deny)
    assert job.run(PLAIN, "eager").saved_entries == 1 and job.run(PLAIN, "eager").traced == 0


def test_a_slow_store_uses_up_its_time(job, machine, monkeypatch):
    machine()
    monkeypatch.setenv("TRIPGUARD_CACHE_TIMEOUT", "0.3")
    Faulty.faults["ls"] = lambda: time.sleep(0.5)  # each call is within its bound, but not all together
    breaks = "def target(x):\n" + "    x = x.cos()\n    torch._dynamo.graph_break()\n" * 3 + "    return x"
    (warning,) = warnings_of(lambda: machine(breaks))
    assert "kept this process waiting" in warning


def test_an_upload_holds_up_no_step(machine, store):
    Faulty.faults["pipe_file"] = (released := threading.Event()).wait
    assert machine(waits=False).saved_entries == 1 and files(store, "entry") == []
    released.set()
    finish_uploads()
    assert machine().traced == 0


def share(path):
    for it in (path, *path.rglob("*")):
        it.chmod(it.stat().st_mode | 0o060)


def test_a_signed_folder_may_be_group_writable(job, monkeypatch):
    job.run(OTHER)
    monkeypatch.setenv("TRIPGUARD_CACHE_KEY", "one secret\n")
    assert job.run(OTHER).traced == 0  # unsigned, but nobody else could have written it
    job.run(PLAIN)
    share(job.folder)
    monkeypatch.setenv("TRIPGUARD_CACHE_KEY", "one secret")
    assert warnings_of(lambda: job.run(PLAIN)) == [] and job.traced == 0
    assert "not signed" in warnings_of(lambda: job.run(OTHER))[0] and job.saved_entries == 1
    assert job.run(OTHER).traced == 0 and all(it.stat().st_mode & 0o020 for it in job.folder.rglob("*"))
    monkeypatch.delenv("TRIPGUARD_CACHE_KEY")
    assert "TRIPGUARD_CACHE_KEY" in warnings_of(lambda: job.run(PLAIN))[0] and job.traced == 1


def test_copy_signs_and_moves_a_cache(job, machine, store, tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.delenv("TRIPGUARD_CACHE_KEY")
        job.run(WITH_BLOBS).run(OTHER)
    url, back = f"faulty://{store}", tmp_path / "back"
    assert main(["cache", "copy", str(job.folder), url]) == main(["cache", "copy", url, str(back)]) == 0
    printed = capsys.readouterr()
    assert printed.out.count("Copied 2 entries") == 2 and "100%" in printed.err
    assert machine(WITH_BLOBS, frozen=True).loaded_entries == 1
    assert main(["cache", "info", url]) == 0 and "program:target (aot_eager" in capsys.readouterr().out
    with monkeypatch.context() as patch:  # a private folder needs no key
        patch.delenv("TRIPGUARD_CACHE_KEY")
        assert job.run(WITH_BLOBS, cache=back, frozen=True).loaded_entries == 1
    assert main(["cache", "clear", url]) == 0 and list(folder.Folder(store).files()) == []
    assert main(["cache", "copy", url, str(back)]) == 2 and "has no cache" in capsys.readouterr().err


def test_copy_signs_nothing_that_it_cannot_trust(job, machine, store, monkeypatch, capsys):
    job.run(WITH_BLOBS)
    flip_a_byte(files(job.folder, "blob")[0])
    job.run(OTHER)
    with monkeypatch.context() as patch:
        patch.delenv("TRIPGUARD_CACHE_KEY")
        job.run(PLAIN)
    share(job.folder)
    assert main(["cache", "copy", str(job.folder), f"faulty://{store}"]) == 1
    errors = capsys.readouterr().err
    assert "not signed" in errors and "missing or damaged" in errors and len(files(store, "entry")) == 1
    Faulty.faults["pipe_file"] = refuse
    assert main(["cache", "copy", str(job.folder), f"faulty://{store}"]) == 2
    assert f"cannot use faulty://{store}: OSError: no space left" in capsys.readouterr().err
