"""A folder of saved entries: who may have written it, and the bound on its size.

FUNCTION/KEY/PROBE/index-SIGNER           what to read from a call (see `index`)
FUNCTION/KEY/PROBE/ANSWER/NNN-ID.tripguard  an entry. Its time of modification is that of its last use
FUNCTION/KEY/WHAT-SIGNER                  a remark on a compile that has left no entry (see `remarks`)
blobs/DIGEST                              a part of any number of entries
DIGEST.lock                               some process is compiling (see `turns`)
"""

import collections
import contextlib
import dataclasses
import os
import re
import stat
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from tripguard._dynamo.saving import archives
from tripguard._dynamo.saving.archives import Archive, DamagedError, UnsafeError

_HEX = "[0-9a-f]{16}"
_BRANCH = re.compile(f"blobs|{_HEX}(/{_HEX}(/{_HEX}(/[0-9a-f]{{4}})?)?)?")
_KINDS = {
    "entry": rf"{_HEX}/{_HEX}/{_HEX}/[0-9a-f]{{4}}/\d{{3}}-{_HEX}\.tripguard",
    "old": rf"{_HEX}/{_HEX}-\d{{3}}-{_HEX}\.tripguard",  # of format 1
    "index": rf"{_HEX}/{_HEX}/{_HEX}/index-[0-9a-f]{{8}}",
    "remark": rf"{_HEX}/{_HEX}/(?:unsaved|given-up)-[0-9a-f]{{8}}",
    "blob": "blobs/[0-9a-f]{64}",
    "lock": rf"{_HEX}\.lock",
}
_FILE = re.compile(
    f"(?:{'|'.join(f'(?P<{kind}>{it})' for kind, it in _KINDS.items())})(?P<draft>\\.\\w+\\.part)?", re.ASCII
)
_MOST_ALIKE = 512  # entries with one answer, each of which may be tried on a miss
_ABANDONED_AFTER = 3600  # seconds, for a file that was never finished
_UNCLAIMED_AFTER = 60  # seconds, for a blob whose entry has not followed it
_SHARED = stat.S_IWGRP | stat.S_IWOTH


def kind_of(name: str) -> str | None:
    """One of `_KINDS`, or `draft`, for a path within a cache. None if Tripguard has not written it."""
    return found.lastgroup if (found := _FILE.fullmatch(name)) else None


class File(NamedTuple):
    name: str
    size: int
    used: float

    @property
    def kind(self) -> str | None:
        return kind_of(self.name)


def _require_private(path: Path, status: os.stat_result) -> None:
    sign = "or sign its entries with TRIPGUARD_CACHE_KEY"
    if status.st_mode & _SHARED:
        raise UnsafeError(f"other users can write to {path}; run `chmod -R go-w` on the cache, {sign}")
    if status.st_uid not in (0, os.geteuid()):
        raise UnsafeError(f"{path} belongs to another user; give the cache to root or to this user, {sign}")


def _set_mode(file: Path | int, mode: int) -> None:
    with contextlib.suppress(OSError):  # some volumes have one mode for all, as those on SMB do
        os.chmod(file, mode)


@dataclasses.dataclass
class Folder:
    path: Path
    most_bytes: float = float("inf")
    key: bytes | None = dataclasses.field(default=None, repr=False)
    is_read_only: bool = False

    def __post_init__(self) -> None:
        self._room, self._next_count = 0.0, 0.0
        self._blobs_of: dict[tuple[str, int], list[str]] = {}

    def __str__(self) -> str:
        return str(self.path)

    def open(self) -> None:
        """Create the folder if need be. Raises OSError if it cannot be used."""
        if not self.is_read_only:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.key is None:
            _require_private(self.path, self.path.stat())
        if not os.access(self.path, os.R_OK | os.X_OK):
            self.path.stat()
            raise OSError("this user may not read it; run `chmod -R a+rX` on it")

    def children(self, name: str) -> Iterator[str]:
        """The names of what Tripguard has written directly under this one, as they are found."""
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            os.scandir(self.path / name) as found,
        ):
            for it in found:
                if is_ours(child := f"{name}/{it.name}".lstrip("/")) and not it.is_symlink():
                    yield child

    def last_use(self, name: str) -> float:
        try:
            return (self.path / name).stat().st_mtime
        except OSError:
            return 0.0

    def files(self, under: str = "") -> Iterator[File]:
        for name in self.children(under):
            if not kind_of(name):
                yield from self.files(name)
                continue
            with contextlib.suppress(FileNotFoundError):  # another process has just removed it
                status = (self.path / name).stat()
                yield File(name, status.st_size, status.st_mtime)

    def _require_private(self, name: str) -> None:
        for part in Path(name).parents:
            _require_private(self.path / part, (self.path / part).stat())

    def get(self, name: str) -> bytes:
        """The bytes of a file that can be trusted. Raises UnsafeError or DamagedError."""
        with open(self.path / name, "rb") as file:
            data, status = file.read(), os.fstat(file.fileno())
        if kind_of(name) == "blob":
            return archives.checked_blob(name, data)
        if not archives.is_signed(data, self.key):
            try:
                self._require_private(name)
                _require_private(self.path / name, status)
            except UnsafeError as error:
                raise UnsafeError(f"it is not signed, and {error}") if self.key else error from None
        return data

    def blob(self, digest: str) -> bytes:
        try:
            return self.get(f"blobs/{digest}")
        except FileNotFoundError:
            return archives.checked_blob(digest, None)

    def read(self, name: str) -> Archive:
        return archives.unpack(self.get(name), self.blob)

    def fetch_blobs(self, archive: Archive) -> None:
        """Raises DamagedError if a blob is missing. Each is checked when it is read."""
        for digest in archive.blobs:
            if not (self.path / "blobs" / digest).exists():
                archives.checked_blob(digest, None)

    def put(self, name: str, data: bytes) -> None:
        """Write a file atomically, so that readers see all of it or none."""
        for _ in range(3):
            with contextlib.suppress(FileNotFoundError):  # another process has removed an empty subfolder
                return self._put(name, data)
        return self._put(name, data)

    def _put(self, name: str, data: bytes) -> None:
        self.open()
        # The top folder keeps others out. Once its owner has shared it, all below it is shared alike.
        shared = self.path.stat().st_mode & (_SHARED | stat.S_ISGID)
        for part in reversed(Path(name).parents[:-1]):
            with contextlib.suppress(FileExistsError):
                (self.path / part).mkdir(0o755)
                _set_mode(self.path / part, 0o755 | shared)
        if self.key is None:
            self._require_private(name)
        path = self.path / name
        descriptor, draft = tempfile.mkstemp(".part", f"{path.name}.", path.parent)
        try:
            with open(descriptor, "wb") as file:
                file.write(data)
                _set_mode(descriptor, 0o644 | shared & _SHARED)
            os.replace(draft, path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise
        self._room -= len(data)

    def has(self, name: str) -> bool:
        with contextlib.suppress(OSError, DamagedError):
            return self.get(name) is not None
        return False

    def write(self, name: str, archive: Archive) -> None:
        data, blobs = archives.pack(archive, self.key)
        if len(data) + sum(map(len, blobs.values())) > self.most_bytes:
            raise OSError(f"an entry is larger than the limit of {self.most_bytes / 2**20:g} MB")
        for digest, blob in blobs.items():
            if not self.has(f"blobs/{digest}"):
                self.put(f"blobs/{digest}", blob)
        self.put(name, data)
        if kind_of(name) == "entry":
            self.trim(name)

    def add_parts(self, name: str, parts: Mapping[str, bytes]) -> None:
        with contextlib.suppress(DamagedError):  # loading reports it
            manifest, present = self.read(name)
            assert isinstance(present, archives.Parts)
            self.write(name, Archive(manifest, {**present.inline, **parts}))

    def mark_used(self, name: str) -> None:
        if not self.is_read_only:
            with contextlib.suppress(OSError):  # the folder may be read-only even so
                os.utime(self.path / name)

    def remove(self, name: str) -> None:
        """Remove a file, and each subfolder that this leaves empty."""
        if not self.is_read_only:
            with contextlib.suppress(OSError):
                (self.path / name).unlink()
                self._prune(name)

    def _prune(self, name: str) -> None:
        with contextlib.suppress(OSError):  # it has other files
            for part in Path(name).parents[:-1]:
                (self.path / part).rmdir()

    def _blobs(self, file: File) -> list[str]:
        if (known := self._blobs_of.get(file[:2])) is None:
            try:
                listed = archives.unpack((self.path / file.name).read_bytes(), self.blob).blobs
            except (OSError, DamagedError):
                listed = {}
            known = self._blobs_of[file[:2]] = [f"blobs/{it}" for it in listed]
        return known

    def trim(self, newest: str) -> None:
        """Keep to the bounds. A large folder is counted only now and then, or when it may be full."""
        alike = [it for it in self.children(newest.rpartition("/")[0]) if it != newest]
        if len(alike) >= _MOST_ALIKE:
            self.remove(min(alike, key=self.last_use))
        if self._room >= 0 and time.monotonic() < self._next_count:
            return
        began, files = time.monotonic(), list(self.files())
        for file in files:
            if file.kind in ("draft", "lock") and time.time() - file.used > _ABANDONED_AFTER:
                self.remove(file.name)
        total = sum(it.size for it in files if it.kind != "draft")
        if total > self.most_bytes:
            total -= self._evict(files, newest, total - self.most_bytes)
        self._room = min(self.most_bytes - total, self.most_bytes / 16)  # others may be writing too
        took = time.monotonic() - began
        self._next_count = began + 100 * took if len(files) > 100 else 0

    def _evict(self, files: list[File], newest: str, wanted: float) -> int:
        """Remove the least recently used entries, with all that only they need. Returns the bytes freed."""
        entries = sorted(
            (it for it in files if it.kind in ("entry", "old", "remark")), key=lambda it: it.used
        )
        shared = {it.name: it for it in files if it.kind in ("blob", "index")}
        indexes = collections.defaultdict(list)
        for name in shared:
            indexes[name.rpartition("/")[0]].append(name)
        needs = {it: [*self._blobs(it), *indexes.get(it.name.rsplit("/", 2)[0], ())] for it in entries}
        users = collections.Counter(name for it in needs.values() for name in it)
        spare = [
            it for it in shared.values() if not users[it.name] and time.time() - it.used > _UNCLAIMED_AFTER
        ]
        freed = sum(it.size for it in spare)
        for entry in (it for it in entries if it.name != newest):
            if freed >= wanted:
                break
            users.subtract(needs[entry])
            gone = [entry, *(shared[it] for it in needs[entry] if it in shared and not users[it])]
            spare += gone
            freed += sum(it.size for it in gone)
        for file in spare:
            self.remove(file.name)
        return freed

    def clear(self) -> list[File]:
        """Remove what Tripguard wrote, and nothing else."""
        files = list(self.files())
        for file in files:
            (self.path / file.name).unlink(missing_ok=True)
            self._prune(file.name)
        return files


def is_ours(name: str) -> bool:
    return bool(_BRANCH.fullmatch(name) or _FILE.fullmatch(name))
