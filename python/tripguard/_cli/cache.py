"""`tripguard cache`: lists, copies or removes saved entries, in a folder or in a remote store."""

import argparse
import collections
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tripguard._cli.program import UsageError
from tripguard._dynamo.saving import archives, options
from tripguard._dynamo.saving.archives import DamagedError, UnsafeError
from tripguard._dynamo.saving.folder import File, Folder
from tripguard._dynamo.saving.remote import Remote, Unavailable

Place = Folder | Remote
_AT_ONCE = 32
_REFUSED = (DamagedError, UnsafeError, FileNotFoundError)


def register(commands: Any) -> None:
    parser = commands.add_parser("cache", help="list, copy or remove saved entries")
    actions = parser.add_subparsers(title="actions", required=True, metavar="ACTION")
    for name, run, places, summary in (
        ("info", _info, ["FOLDER_OR_URL"], "list the saved entries by function"),
        ("copy", _copy, ["FROM", "TO"], "copy a cache between folders and stores, and sign it"),
        ("clear", _clear, ["FOLDER_OR_URL"], "remove what Tripguard wrote, and nothing else"),
    ):
        action = actions.add_parser(name, help=summary, description=summary)
        for place in places:
            action.add_argument(place)
        action.set_defaults(run=functools.partial(_run, run, places))


def _place(location: str) -> Place:
    if not location:  # as from a shell's variable that is not set
        raise UsageError("the name of the folder is empty")
    if not options.is_url(location):
        return Folder(Path(os.path.expanduser(location)), key=options.key())
    options.require_usable(location)
    return Remote(location, options.key(), options.seconds_for_a_store())


def _run(run: Callable[..., int], names: list[str], given: argparse.Namespace) -> int:
    try:
        places = [_place(getattr(given, it)) for it in names]
        if isinstance(places[0], Folder) and not places[0].path.is_dir():
            raise UsageError(f"{places[0]} is not a folder")
        return run(*places)
    except Unavailable as error:
        stores = " or ".join(str(it) for it in places if isinstance(it, Remote))
        raise UsageError(f"cannot use {stores}: {error}") from error
    except (OSError, ValueError) as error:
        raise UsageError(str(error)) from error


def _plural(count: int) -> str:
    return f"{count:,} {'entry' if count == 1 else 'entries'}"


def _total(files: list[File]) -> str:
    count = sum(it.kind in ("entry", "old") for it in files)
    return f"{_plural(count)}, {sum(it.size for it in files) / 2**20:.1f} MB"


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)


def _checked(get: Callable[..., bytes], *arguments: Any) -> bytes | Exception:
    try:
        return get(*arguments)
    except _REFUSED as error:
        return error


def _contents(place: Place, files: list[File]) -> Iterator[dict[File, bytes | Exception]]:
    """A few files at a time, each with its bytes, or else why those cannot be trusted."""
    for batch in (files[it : it + _AT_ONCE] for it in range(0, len(files), _AT_ONCE)):
        if isinstance(place, Folder):
            yield {it: _checked(place.get, it.name) for it in batch}
        else:
            found = place.each(place.get_now, [it[:2] for it in batch])
            yield {it: _checked(place.checked, it.name, data) for it, data in zip(batch, found, strict=True)}


def _opened(data: bytes | Exception, blobs: set[str]) -> archives.Archive:
    """Raises one of `_REFUSED`."""
    if isinstance(data, Exception):
        raise data
    archive = archives.unpack(data, str.encode)  # no blob is read
    if not blobs.issuperset(f"blobs/{it}" for it in archive.blobs):
        raise DamagedError("a part of it is missing or damaged")
    return archive


def _function(manifest: dict[str, Any]) -> str:
    after = f", after line {manifest['resumes_at']}" if manifest["resumes_at"] else ""
    return f"{manifest['function']}{after} ({manifest['backend']}, PyTorch {manifest['torch']})"


def _info(cache: Place) -> int:
    files = list(cache.files())
    blobs = {it.name for it in files if it.kind == "blob"}
    entries: dict[str, list[File]] = collections.defaultdict(list)
    shared: dict[str, dict[str, int]] = collections.defaultdict(dict)
    for batch in _contents(cache, [it for it in files if it.kind in ("entry", "old")]):
        for file, data in batch.items():
            try:
                archive = _opened(data, blobs)
                shared[what := _function(archive.manifest)] |= archive.blobs
            except (*_REFUSED, KeyError) as error:
                what = f"passed over: {'it is of an older format' if file.kind == 'old' else error}"
            entries[what].append(file)
    print(f"{cache}: {_total(files)}")
    if entries:
        when = "Last used" if isinstance(cache, Folder) else "Written"
        print(f"\n{'Entries':>7}  {'Size':>10}  {when:16}  Function")
    for what, alike in sorted(entries.items()):
        size = sum(it.size for it in alike) + sum(shared[what].values())
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(max(it.used for it in alike)))
        print(f"{len(alike):7,}  {size / 1024:7,.0f} kB  {used}  {_printable(what)}")
    return 0


def _put(target: Place, files: dict[str, bytes]) -> None:
    if isinstance(target, Folder):
        for name, data in files.items():
            target.put(name, data)
    else:
        target.each(lambda name: target.put_now(name, files[name]), [(it, len(files[it])) for it in files])


def _copy(source: Place, target: Place) -> int:
    """Blobs go first and entries last, so a job may read the target meanwhile. What is there is replaced."""
    from rich import console, progress

    files, blobs, copied = list(source.files()), set[str](), list[File]()
    if not files and isinstance(source, Remote):  # a store cannot tell an empty folder from a misspelt one
        raise UsageError(f"{source} has no cache")
    if isinstance(target, Folder):
        target.open()
    left_out: collections.Counter[str] = collections.Counter()
    columns = "Copying", progress.BarColumn(), progress.TaskProgressColumn(), progress.DownloadColumn()
    with progress.Progress(*columns, console=console.Console(stderr=True)) as bar:
        kinds = [[it for it in files if it.kind == kind] for kind in ("blob", "index", "remark", "entry")]
        task = bar.add_task("", total=sum(it.size for alike in kinds for it in alike))
        for batch in (it for alike in kinds for it in _contents(source, alike)):
            ready: dict[str, bytes] = {}
            for file, data in batch.items():
                try:
                    ready.update([_for_the_target(file, data, blobs, target.key)])
                    copied.append(file)
                except _REFUSED as error:
                    left_out[str(error)] += file.kind == "entry"
            _put(target, ready)
            blobs.update(ready)
            bar.advance(task, sum(it.size for it in batch))
    print(f"Copied {_total(copied)}, from {source} to {target}.")
    for reason, count in (+left_out).items():
        print(f"tripguard cache: left out {_plural(count)}: {_printable(reason)}", file=sys.stderr)
    return int(left_out.total() > 0)


def _for_the_target(
    file: File, data: bytes | Exception, blobs: set[str], key: bytes | None
) -> tuple[str, bytes]:
    """A file's name and bytes there. Without a key, a signature stays as it is."""
    if isinstance(data, Exception):
        raise data
    if file.kind != "blob":
        _opened(data, blobs)
    if file.kind == "blob" or key is None:
        return file.name, data
    renamed = archives.named_for(file.name.rpartition("-")[0], key)
    return file.name if file.kind == "entry" else renamed, archives.signed(data, key)


def _clear(cache: Place) -> int:
    print(f"Removed {_total(cache.clear())}, from {cache}.")
    return 0
