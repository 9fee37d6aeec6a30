"""The folder of saved entries. It has a subfolder for each function, and in that one file for each entry.

A file is a zip archive, whose checksums expose damage. Its time of modification is that of its last use.
"""

import contextlib
import dataclasses
import functools
import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from tripguard._dynamo.saving import archives
from tripguard._dynamo.saving.archives import Archive, DamagedError, UnsafeError

_SUBFOLDER = re.compile(r"[0-9a-f]{16}")
_FILE = re.compile(r"[0-9a-f]{16}-\d{3}-[0-9a-f]{16}\.tripguard(\.\w+\.part)?", re.ASCII)
_MOST_PER_FUNCTION = 256  # each may be tried on a miss
_ABANDONED_AFTER = 3600  # seconds, for a file that was never finished


class File(NamedTuple):
    path: Path
    size: int
    used: float

    @property
    def is_finished(self) -> bool:
        return self.path.suffix == ".tripguard"


def _require_private(path: Path, status: os.stat_result) -> None:
    if status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise UnsafeError(f"other users can write to {path}; `chmod go-w` mends that")
    if status.st_uid not in (0, os.geteuid()):
        raise UnsafeError(f"{path} belongs to another user")


def read(path: Path) -> Archive:
    _require_private(path.parent, path.parent.stat())
    with open(path, "rb") as file:
        _require_private(path, os.fstat(file.fileno()))
        data = file.read()
    archives.is_signed(data, None)
    return archives.unpack(data, functools.partial(_read_blob, path.parents[1] / "blobs"))


def _read_blob(folder: Path, name: str) -> bytes:
    try:
        return archives.checked_blob(name, (folder / name).read_bytes())
    except FileNotFoundError:
        return archives.checked_blob(name, None)


def _listed(folder: Path, pattern: re.Pattern[str]) -> list[os.DirEntry[str]]:
    try:
        return [it for it in os.scandir(folder) if pattern.fullmatch(it.name) and not it.is_symlink()]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _files_in(subfolder: Path) -> Iterator[File]:
    for entry in _listed(subfolder, _FILE):
        with contextlib.suppress(FileNotFoundError):  # another process has just removed it
            if entry.is_file():
                yield File(Path(entry), entry.stat().st_size, entry.stat().st_mtime)


@dataclasses.dataclass(frozen=True)
class Folder:
    path: Path
    most_bytes: int = 0

    def open(self) -> None:
        """Create the folder if need be. Raises OSError if it cannot be used."""
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        _require_private(self.path, self.path.stat())

    def files(self) -> list[File]:
        return [it for entry in _listed(self.path, _SUBFOLDER) for it in _files_in(Path(entry))]

    def entries_of(self, function: str) -> list[File]:
        """The finished files of the function with this digest, the most recently used first."""
        found = [it for it in _files_in(self.path / function[:16]) if it.is_finished]
        return sorted(found, key=lambda it: -it.used)

    def path_for(self, function: str, key: str, number: int, guards: str) -> Path:
        """An entry's path. `number` counts the function's earlier entries; the others are digests."""
        return self.path / function[:16] / f"{key[:16]}-{min(number, 999):03}-{guards[:16]}.tripguard"

    def write(self, path: Path, archive: Archive) -> None:
        """Write an entry atomically, so that readers see all of it or none, and then trim the folder."""
        if sum(map(len, archive.parts.values())) > self.most_bytes:
            raise OSError(f"an entry is larger than the limit of {self.most_bytes / 2**20:g} MB")
        self.open()
        data, blobs = archives.pack(archive, None)
        for name, blob in blobs.items():
            self._put(self.path / "blobs" / name, blob)
        self._put(path, data)
        self._trim(path)

    def _put(self, path: Path, data: bytes) -> None:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        _require_private(path.parent, path.parent.stat())
        descriptor, draft = tempfile.mkstemp(".part", f"{path.name}.", path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
            os.chmod(draft, 0o644)  # the folder keeps others out, until its owner shares it
            os.replace(draft, path)
        except BaseException:
            remove(Path(draft))
            raise

    def add_part(self, path: Path, name: str, data: bytes) -> None:
        with contextlib.suppress(DamagedError):  # loading reports it
            manifest, parts = read(path)
            self.write(path, Archive(manifest, {**parts, name: data}))

    def _trim(self, newest: Path) -> None:
        total, siblings = 0, 0
        for file in sorted(self.files(), key=lambda it: (it.path != newest, -it.used)):
            total, siblings = total + file.size, siblings + (file.path.parent == newest.parent)
            if not file.is_finished:
                is_spare = time.time() - file.used > _ABANDONED_AFTER
            else:
                is_crowded = file.path.parent == newest.parent and siblings > _MOST_PER_FUNCTION
                is_spare = file.path != newest and (total > self.most_bytes or is_crowded)
            if is_spare:
                remove(file.path)
                is_past_the_limit = file.is_finished and total > self.most_bytes
                if not is_past_the_limit:  # otherwise the total stays too high, so that older files go too
                    total -= file.size

    def clear(self) -> list[File]:
        """Remove what Tripguard wrote, and nothing else."""
        files = self.files()
        for file in files:
            file.path.unlink(missing_ok=True)
        for entry in _listed(self.path, _SUBFOLDER):
            with contextlib.suppress(OSError):  # it has other files
                os.rmdir(entry)
        return files


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):  # the folder may be read-only
        os.utime(path)


def remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
