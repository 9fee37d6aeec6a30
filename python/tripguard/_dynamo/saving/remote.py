"""A store that fsspec can reach. It is used only from threads of ours, so no wait for it is unbounded."""

import contextlib
import datetime
import functools
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import Any, TypeVar

from tripguard._dynamo.saving import archives, folder, options

T = TypeVar("T")
_THREADS = 16


def allowance(size: int) -> float:
    """The seconds that a healthy store may take over one file: a long round trip, and a megabyte a second."""
    return 0.25 + size / 2**20


class Unavailable(OSError):
    """The store has failed, or is too slow."""


class Threads:
    """Unlike `ThreadPoolExecutor`, it lets the process end while a call hangs."""

    def __init__(self, count: int) -> None:
        self._calls: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(count):
            threading.Thread(target=self._work, name="tripguard-cache", daemon=True).start()

    def submit(self, function: Callable[..., T], *arguments: object) -> futures.Future[T]:
        future: futures.Future[T] = futures.Future()
        self._calls.put((future, functools.partial(function, *arguments)))
        return future

    def _work(self) -> None:
        while True:
            self._run(*self._calls.get())

    @staticmethod
    def _run(future: futures.Future[Any], call: Callable[[], object]) -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except Exception as error:
                future.set_exception(error)


class Remote:
    """Each method that waits raises Unavailable if the store fails or has used up its time."""

    def __init__(self, url: str, key: bytes | None, patience: float) -> None:
        self.url, self.key, self.patience = url, key, patience
        self._credit = patience
        """The seconds that the store may yet be late by, over all calls."""
        self._opening = threading.Lock()

    def __str__(self) -> str:
        return options.shown(self.url)

    @functools.cached_property
    def _threads(self) -> Threads:
        return Threads(_THREADS)

    @functools.cached_property
    def _opened(self) -> tuple[Any, str]:
        import fsspec

        system, root = fsspec.core.url_to_fs(self.url)
        return system, root.rstrip("/")

    def _at(self, name: str) -> tuple[Any, str]:
        with self._opening:
            system, root = self._opened
        return system, f"{root}/{name}".rstrip("/")

    def failure(self, error: BaseException) -> Unavailable:
        text = f"{type(error).__name__}: {options.hidden_in(str(error), self.url)}"
        return error if isinstance(error, Unavailable) else Unavailable(text.splitlines()[0][:200])

    def each(self, function: Callable[..., T], calls: Iterable[tuple[Any, int]]) -> list[T]:
        """Call a function on many arguments at once. With each comes the number of bytes that it moves."""
        try:
            started = [(self._threads.submit(function, argument), size) for argument, size in calls]
        except RuntimeError as refusal:  # no thread can be started
            raise self.failure(refusal) from None
        try:
            for future, size in started:
                began, allowed = time.monotonic(), self._credit + allowance(size)
                if not futures.wait([future], allowed).done:
                    raise Unavailable(f"it has kept this process waiting for over {self.patience:g} s")
                self._credit = min(allowed - (time.monotonic() - began), self.patience)
                if error := future.exception():
                    raise self.failure(error) from None  # its text may have a password
        finally:
            for future, _ in started:
                future.cancel()
        return [it.result() for it, _ in started]

    # These block for as long as the store does.

    def list_now(self, name: str) -> list[str]:
        system, path = self._at(name)
        system.invalidate_cache()
        try:
            listed = system.ls(path, detail=False)
        except FileNotFoundError:
            return []
        names = (f"{name}/{it.rstrip('/').rpartition('/')[2]}".lstrip("/") for it in listed)
        return list(filter(folder.is_ours, names))

    def get_now(self, name: str) -> bytes | None:
        system, path = self._at(name)
        try:
            return bytes(system.cat_file(path))
        except FileNotFoundError:
            return None

    def has_now(self, name: str) -> bool:
        system, path = self._at(name)
        return bool(system.exists(path))

    def put_now(self, name: str, data: bytes) -> None:
        system, path = self._at(name)
        if not system.async_impl:  # an object store has no folders, and would make a bucket
            system.makedirs(path.rpartition("/")[0], exist_ok=True)
        if not getattr(system, "local_file", False):
            system.pipe_file(path, data)
            return
        # Unlike an object store, a mounted folder would show the file to readers half written.
        system.pipe_file(draft := f"{path}.{uuid.uuid4().hex}.part", data)
        system.mv(draft, path)

    def _remove_now(self, name: str) -> None:
        system, path = self._at(name)
        with contextlib.suppress(FileNotFoundError):
            system.rm_file(path)

    def _find_now(self, under: str) -> list[folder.File]:
        system, path = self._at(under)
        root = self._at("")[1]
        found = system.find(path, detail=True).items()
        files = (
            folder.File(name.removeprefix(root).lstrip("/"), it["size"], _time(it)) for name, it in found
        )
        return [it for it in files if it.kind]

    # These wait for a bounded time.

    def children(self, name: str) -> list[str]:
        return self.each(self.list_now, [(name, 0)])[0]

    def files(self) -> list[folder.File]:
        tops = ((it, 2**26) for it in self.children(""))  # a long listing is given a minute
        return [it for found in self.each(self._find_now, tops) for it in found]

    def checked(self, name: str, data: bytes | None) -> bytes:
        """Raises FileNotFoundError, UnsafeError or DamagedError unless the key vouches for these bytes."""
        if folder.kind_of(name) == "blob":
            return archives.checked_blob(name, data)
        if data is None:
            raise FileNotFoundError(name)
        if not archives.is_signed(data, self.key):
            raise archives.UnsafeError("it is not signed")
        return data

    def get(self, name: str, size: int = 2**20) -> bytes:
        return self.checked(name, self.each(self.get_now, [(name, size)])[0])

    def clear(self) -> list[folder.File]:
        files = self.files()
        self.each(self._remove_now, ((it.name, 0) for it in files))
        return files


def _time(details: dict[str, Any]) -> float:
    """When a file was written. Each driver has its own name for that."""
    found = next(filter(None, map(details.get, ("mtime", "LastModified", "last_modified", "created"))), 0)
    if isinstance(found, datetime.datetime):
        return found.timestamp()
    return found if isinstance(found, int | float) else 0
