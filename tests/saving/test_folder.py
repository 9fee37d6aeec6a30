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
    cache, name = folder.Folder(path.parents[4]), "/".join(path.parts[-5:])
    manifest, parts = cache.read(name)
    manifest |= changes.pop("manifest", {})
    cache.write(name, archives.Archive(manifest, {**parts.inline, **changes}))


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
    assert "No space" in warning and not any(job.folder.rglob("*.*"))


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


def write(cache, letter, size=1000, **parts):
    name = f"{letter * 16}/{'0' * 16}/{'0' * 16}/0000/000-{'0' * 16}.tripguard"
    cache.write(name, archives.Archive({}, {"part": letter.encode() * size, **parts}))
    return name


def test_the_least_recently_used_go_first(tmp_path):
    cache = folder.Folder(tmp_path, most_bytes=4800)
    names = [write(cache, it) for it in "abc"]
    for age, name in enumerate(names):
        os.utime(tmp_path / name, (age, age))
    cache.mark_used(names[0])
    write(cache, "d")
    assert [(tmp_path / it).exists() for it in names] == [True, False, True]
    with pytest.raises(OSError, match="larger than the limit"):
        write(cache, "e", 5000)


def test_a_blob_is_stored_once_and_is_checked(tmp_path):
    cache, blob = folder.Folder(tmp_path), archives.Blob(b"kernel")
    names = [write(cache, it) for it in "ab"]
    for name in names:
        cache.add_parts(name, {"late": blob})
    assert [cache.read(it).parts["late"] for it in names] == [blob] * 2
    (file,) = (tmp_path / "blobs").iterdir()
    for harm in (flip_a_byte, os.unlink):
        harm(file)
        with pytest.raises(archives.DamagedError):
            cache.read(names[0]).parts["late"]
        write(cache, "c", late=blob)
        assert cache.read(names[0]).parts["late"] == blob


def test_a_blob_goes_with_the_last_entry_that_has_it(tmp_path):
    cache = folder.Folder(tmp_path, most_bytes=35_000)
    common, *own = (archives.Blob(bytes([it]) * 10_000) for it in range(4))
    for age, (letter, blob) in enumerate(zip("abc", own, strict=True)):
        os.utime(tmp_path / write(cache, letter, 1, common=common, own=blob), (age, age))
    assert {it.name for it in (tmp_path / "blobs").iterdir()} == {it.name for it in (common, *own[1:])}
    assert not (tmp_path / ("a" * 16)).exists()


def test_a_kill_in_the_middle_of_a_write(tmp_path):
    def write_and_die():
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        write(cache, "a", 9)

    name = write(cache := folder.Folder(tmp_path, 2**20), "a")
    (process := FORK.Process(target=write_and_die)).start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert sorted(it.kind for it in cache.files()) == ["draft", "entry"]
    assert cache.read(name).parts == {"part": b"a" * 1000}
    for file in cache.files():
        os.utime(tmp_path / file.name, (0, 0))
    write(cache, "b")
    assert [it.kind for it in cache.files()] == ["entry"] * 2


def test_eight_processes_share_it(tmp_path):
    def work():
        for letter in "abcdef" * 10:
            write(cache, letter, 20_000)
            for file in cache.files():
                with contextlib.suppress(FileNotFoundError):
                    assert file.kind == "draft" or len(cache.read(file.name).parts["part"]) == 20_000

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
    assert sorted(it for it in job.folder.rglob("*") if it not in first.parents) == sorted(theirs)
    assert main(["cache", "info", str(theirs[0])]) == 2
