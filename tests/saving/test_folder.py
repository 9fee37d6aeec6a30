"""The folder: damage, sharing, permissions, its size, and the command that looks after it."""

import contextlib
import errno
import multiprocessing
import os
import random
import signal
import warnings
import zipfile

import pytest

import tripguard
from tripguard._cli import main
from tripguard._dynamo.saving import archives, folder

PLAIN = "target = lambda x: x.sin() + 1"
OTHER = "def target(x):\n    return x.cos()"
FORK = multiprocessing.get_context("fork")


def warnings_of(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tripguard.TripguardWarning)
        run()
    return [str(it.message) for it in caught if it.category is tripguard.TripguardWarning]


def rewritten(path, **changes):
    manifest, parts = folder.read(path)
    manifest |= changes.pop("manifest", {})
    folder.Folder(path.parents[1], 2**30).write(path, folder.Archive(manifest, {**parts, **changes}))


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "truncated": lambda it: it.write_bytes(it.read_bytes()[:-100]),
    "empty": lambda it: it.write_bytes(b""),
    "one flipped bit": flip_a_byte,
    "noise": lambda it: it.write_bytes(random.Random(0).randbytes(5000)),
    "another zip": lambda it: zipfile.ZipFile(it, "w").close(),
    "the first format": lambda it: rewritten(it, manifest={"format": 1}),
    "a later format": lambda it: rewritten(it, manifest={"format": archives.FORMAT + 1}),
    "another function's": lambda it: rewritten(it, manifest={"function": "other"}),
    "code that does not load": lambda it: rewritten(it, code=b"nonsense"),
    "writable by others": lambda it: it.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_bad_file_costs_a_trace_and_one_warning(job, damage):
    DAMAGE[damage](*job.run(PLAIN).files())
    assert len(warnings_of(lambda: job.run(PLAIN))) == 1
    assert (job.traced, job.rejected_entries, job.saved_entries) == (1, 1, 1)
    assert warnings_of(lambda: job.run(PLAIN)) == [] and job.traced == 0


def test_a_full_disk_costs_one_warning_and_leaves_nothing(job, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(zipfile.ZipFile, "writestr", full)
    (warning,) = warnings_of(lambda: job.run(PLAIN).run(OTHER))
    assert "No space" in warning and folder.Folder(job.folder).files() == []


def test_a_read_only_folder_serves_hits(job, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    job.run(PLAIN)
    for name in ("utime", "replace", "chmod"):  # permissions would not stop root
        monkeypatch.setattr(os, name, refuse)
    assert warnings_of(lambda: job.run(PLAIN)) == [] and job.loaded_entries == 1


def test_the_folder_is_private_or_is_refused(job):
    assert job.run(PLAIN).folder.stat().st_mode & 0o777 == 0o700
    job.folder.chmod(0o777)
    (warning,) = warnings_of(lambda: job.run(PLAIN))
    assert "other users can write" in warning and (job.traced, job.saved_entries) == (1, 0)


def test_a_subfolder_that_others_can_write_to_is_refused(job):
    job.run(PLAIN).files()[0].parent.chmod(0o777)
    assert "other users can write" in warnings_of(lambda: job.run(PLAIN))[0]
    assert (job.traced, job.saved_entries) == (1, 0)


def test_bad_settings_are_named(job, tmp_path, monkeypatch):
    for value, error in ((True, TypeError), ("", ValueError)):
        with pytest.raises(error, match="path of a folder"):
            tripguard.enable(cache=value)
    (tmp_path / "file").touch()
    assert "File exists" in warnings_of(lambda: tripguard.enable(cache=tmp_path / "file"))[0]
    monkeypatch.setenv("TRIPGUARD_CACHE_MB", "lots")
    assert "TRIPGUARD_CACHE_MB" in warnings_of(lambda: tripguard.enable(cache=job.folder))[0]


def test_it_is_off_unless_asked_for(job, monkeypatch):
    assert job.run(PLAIN, cache=None).saved_entries == 0 and not job.folder.exists()
    monkeypatch.setenv("TRIPGUARD_CACHE", str(job.folder))
    assert job.run(PLAIN, cache=None).saved_entries == 1


def write(cache, name, size=1000):
    path = cache.path_for(name * 16, "0" * 16, 0, "0" * 16)
    cache.write(path, folder.Archive({}, {"part": name.encode() * size}))
    return path


def test_the_least_recently_used_go_first(tmp_path):
    cache = folder.Folder(tmp_path, most_bytes=4800)
    paths = [write(cache, it) for it in "abc"]
    for age, path in enumerate(paths):
        os.utime(path, (age, age))
    folder.mark_used(paths[0])
    write(cache, "d")
    assert [it.exists() for it in paths] == [True, False, True]
    with pytest.raises(OSError, match="larger than the limit"):
        write(cache, "e", 5000)


def test_a_blob_is_stored_once_and_is_checked(tmp_path):
    cache, blob = folder.Folder(tmp_path, 2**20), archives.Blob(b"kernel")
    paths = [write(cache, it) for it in "ab"]
    for path in paths:
        cache.add_part(path, "late", blob)
    assert [folder.read(it).parts["late"] for it in paths] == [blob] * 2
    (file,) = (tmp_path / "blobs").iterdir()
    for harm in (flip_a_byte, os.unlink):
        harm(file)
        with pytest.raises(archives.DamagedError):
            folder.read(paths[0]).parts["late"]


def test_a_kill_in_the_middle_of_a_write(tmp_path):
    def write_and_die():
        os.chmod = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        write(cache, "a", 9)

    path = write(cache := folder.Folder(tmp_path, 2**20), "a")
    (process := FORK.Process(target=write_and_die)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and len(cache.files()) == 2
    assert [it.path for it in cache.entries_of("a" * 16)] == [path]
    assert folder.read(path).parts == {"part": b"a" * 1000}
    for file in cache.files():
        os.utime(file.path, (0, 0))
    write(cache, "b")
    assert all(it.is_finished for it in cache.files())


def test_eight_processes_share_it(tmp_path):
    def work():
        for name in "abcdef" * 10:
            write(cache, name, 20_000)
            for file in cache.files():
                with contextlib.suppress(FileNotFoundError):
                    assert not file.is_finished or len(folder.read(file.path).parts["part"]) == 20_000

    cache, processes = folder.Folder(tmp_path, 100_000), [FORK.Process(target=work) for _ in range(8)]
    for action in ("start", "join"):
        for process in processes:
            getattr(process, action)()
    assert [it.exitcode for it in processes] == [0] * 8


def test_info_lists_entries_and_clear_removes_only_those(job, capsys):
    first, second = job.run(PLAIN).run(OTHER).files()
    theirs = [job.folder / "notes.txt", first.with_name("weights.tripguard")]
    for path in theirs:
        path.write_text("mine")
    assert main(["cache", "info", str(job.folder)]) == 0
    listed = capsys.readouterr().out
    assert "2 entries" in listed and "program:target (aot_eager" in listed and "program:<lambda>" in listed
    second.write_bytes(b"\xff")
    assert main(["cache", "info", str(job.folder)]) == 0 and "damaged" in capsys.readouterr().out
    assert main(["cache", "clear", str(job.folder)]) == 0
    assert sorted(it for it in job.folder.rglob("*") if it != first.parent) == sorted(theirs)
    assert main(["cache", "info", str(theirs[0])]) == 2
