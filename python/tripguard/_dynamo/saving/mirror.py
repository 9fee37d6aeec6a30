"""A local folder in front of a remote store. It fetches what it lacks, and uploads in the background."""

import atexit
import contextlib
import os
import threading
import time
from concurrent import futures
from pathlib import Path

from tripguard._dynamo.saving import archives
from tripguard._dynamo.saving.archives import Archive, DamagedError, UnsafeError
from tripguard._dynamo.saving.events import log
from tripguard._dynamo.saving.folder import Folder, kind_of
from tripguard._dynamo.saving.remote import Remote, Threads, Unavailable, allowance
from tripguard._warnings import warn_once

_UPLOADERS = 8


class _Link:
    """One process's use of the store. Threads and connections do not survive a fork."""

    def __init__(self, mirror: "Mirror") -> None:
        self.mirror, self.pid = mirror, os.getpid()
        self.remote = Remote(mirror.url, mirror.key, mirror.patience)
        self.may_read, self.may_write = True, mirror.uploads
        self.is_there: set[str] = set()
        """The files that this process has fetched or uploaded."""
        self._waiting: dict[str, bool] = {}
        """The files to upload, each with whether it replaces the store's."""
        self._last: futures.Future[None] | None = None
        self._earned: list[float] = []
        """The allowance of each upload that has begun."""
        self._running: dict[str, float] = {}

    def fail(self, what: str, error: BaseException) -> None:
        self.may_write = False
        log.info("the store %s has failed: %s", self.remote, reason := self.remote.failure(error))
        warn_once(
            f"Tripguard cannot {what} {self.remote}, and goes on with {self.mirror.path}: {reason}.",
            cause=f"the store {self.remote}",
        )

    def upload(self, name: str, *, replaces: bool) -> None:
        if not self.may_write or (name in self.is_there and not replaces):
            return
        if self._last is None:
            try:
                self._in_order, self._at_once = Threads(1), Threads(_UPLOADERS)
            except RuntimeError as error:  # no thread can be started
                self.fail("upload to", error)
                return
            # Drivers need this module, which shuts down before `atexit` runs. Later hooks of its kind run
            # first. A child of `multiprocessing` runs those too, though no `atexit` function.
            import concurrent.futures.thread  # noqa: F401

            with contextlib.suppress(RuntimeError):  # the main thread has ended already
                threading._register_atexit(self.finish)  # type: ignore[attr-defined]
            atexit.register(self.finish)
        self._waiting[name] = replaces or self._waiting.get(name, False)
        self._last = self._in_order.submit(self._send, name)

    def _send(self, name: str) -> None:
        """Blobs go first, so that no reader finds an entry without them."""
        if (replaces := self._waiting.pop(name, None)) is None or not self.may_write:
            return
        try:
            if replaces or not self.remote.has_now(name):
                try:
                    data = Folder.get(self.mirror, name)
                except (OSError, DamagedError):  # it has been evicted
                    return
                blobs = {f"blobs/{it}" for it in archives.unpack(data, self.mirror.blob).blobs}
                for sent in [self._at_once.submit(self._send_blob, it) for it in blobs - self.is_there]:
                    sent.result()
                self._put(name, archives.signed(data, self.mirror.key))
                log.debug("uploaded %s to %s", name, self.remote)
            self.is_there.add(name)
        except Exception as error:
            self.fail("upload to", error)

    def _send_blob(self, name: str) -> None:
        if self.may_write:
            self._put(name, Folder.get(self.mirror, name))
            self.is_there.add(name)

    def _put(self, name: str, data: bytes) -> None:
        self._running[name] = allowance(len(data))
        self._earned.append(self._running[name])
        self.remote.put_now(name, data)
        del self._running[name]

    def finish(self) -> None:
        """Wait for the uploads, while the store keeps up."""
        if self._last is None or self.pid != os.getpid():
            return
        start = len(self._earned)
        deadline = time.monotonic() + self.remote.patience + sum([*self._running.values()])
        while self.may_write and not futures.wait([self._last], 0.05).done:
            if time.monotonic() > deadline + sum(self._earned[start:]):
                self.fail("upload to", Unavailable(f"it is over {self.remote.patience:g} s late at exit"))


class Mirror(Folder):
    """A read-only job still writes to the folder, so that the ranks of one machine share their work."""

    def __init__(
        self, path: Path, most_bytes: int, key: bytes | None, url: str, patience: float, uploads: bool
    ) -> None:
        super().__init__(path, most_bytes, key)
        self.url, self.patience, self.uploads = url, patience, uploads
        self._link = _Link(self)

    def __str__(self) -> str:
        return str(self.link.remote)

    @property
    def link(self) -> _Link:
        if self._link.pid != os.getpid():
            self._link = _Link(self)
        return self._link

    def _failed(self, error: Unavailable) -> None:
        self.link.may_read = False
        self.link.fail("read from", error)

    def remote_children(self, name: str) -> list[str]:
        try:
            return self.link.remote.children(name) if self.link.may_read else []
        except Unavailable as error:
            self._failed(error)
            return []

    def _fetch(self, sizes: dict[str, int]) -> list[bytes]:
        """Copy files from the store. Each is checked before it is written."""
        link = self.link
        try:
            found = link.remote.each(link.remote.get_now, sizes.items()) if link.may_read else None
        except Unavailable as error:
            found = None
            self._failed(error)
        if found is None:
            raise FileNotFoundError(str(self))
        fetched = [link.remote.checked(name, data) for name, data in zip(sizes, found, strict=True)]
        link.is_there.update(sizes)
        for name, data in zip(sizes, fetched, strict=True):
            log.debug("fetched %s from %s", name, link.remote)
            with contextlib.suppress(OSError):  # a full disk costs another fetch
                self.put(name, data)
        return fetched

    def get(self, name: str) -> bytes:
        try:
            return super().get(name)
        except (FileNotFoundError, DamagedError, UnsafeError):
            return self._fetch({name: 2**20})[0]

    def has(self, name: str) -> bool:
        with contextlib.suppress(OSError, DamagedError):
            return super().get(name) is not None
        return False

    def blob(self, digest: str) -> bytes:
        return self.get(f"blobs/{digest}")

    def fetch_blobs(self, archive: Archive) -> None:
        sizes = {f"blobs/{digest}": size for digest, size in archive.blobs.items()}
        if missing := {name: it for name, it in sizes.items() if not (self.path / name).exists()}:
            self._fetch(missing)

    def write(self, name: str, archive: Archive) -> None:
        super().write(name, archive)
        self.link.upload(name, replaces=True)

    def mark_used(self, name: str) -> None:
        """An earlier job may have been killed before its uploads, or have found the store down."""
        super().mark_used(name)
        if name in self.link.is_there and kind_of(name) == "entry":
            with contextlib.suppress(OSError):
                self.trim(name)
        self.link.upload(name, replaces=False)
