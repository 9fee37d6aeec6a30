"""`tripguard cache`: lists or removes the entries that are saved in a folder."""

import argparse
import time
from pathlib import Path
from typing import Any

from tripguard._cli.program import UsageError
from tripguard._dynamo.saving import archives, folder


def register(commands: Any) -> None:
    parser = commands.add_parser("cache", help="list or remove saved entries")
    actions = parser.add_subparsers(title="actions", required=True, metavar="ACTION")
    for name, run, summary in (
        ("info", _info, "list the saved entries"),
        ("clear", _clear, "remove what Tripguard wrote, and nothing else"),
    ):
        action = actions.add_parser(name, help=summary, description=summary)
        action.add_argument("folder", type=Path, metavar="FOLDER")
        action.set_defaults(run=lambda options, run=run: _in_folder(run, options))


def _in_folder(run: Any, options: argparse.Namespace) -> int:
    path = options.folder.expanduser()
    if not path.is_dir():
        raise UsageError(f"{path} is not a folder")
    try:
        run(folder.Folder(path))
    except OSError as error:
        raise UsageError(str(error)) from error
    return 0


def _total(files: list[folder.File]) -> str:
    count = sum(it.is_finished for it in files)
    return f"{count:,} {'entry' if count == 1 else 'entries'}, {sum(it.size for it in files) / 2**20:.1f} MB"


def _contents(file: folder.File) -> str:
    try:
        manifest = folder.read(file.path).manifest
        after = f", after line {manifest['resumes_at']}" if manifest["resumes_at"] else ""
        text = f"{manifest['function']}{after} ({manifest['backend']}, PyTorch {manifest['torch']})"
    except (OSError, KeyError, archives.DamagedError) as error:
        text = f"{file.path.name} is passed over: {error}"
    return text if text.isprintable() else ascii(text)


def _info(cache: folder.Folder) -> None:
    files = sorted(cache.files(), key=lambda it: -it.used)
    print(f"{cache.path}: {_total(files)}")
    if files:
        print(f"\n{'Last used':16}  {'Size':>9}  Function")
    for file in files:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(file.used))
        what = _contents(file) if file.is_finished else "a write that has not finished"
        print(f"{used}  {file.size / 1024:6,.0f} kB  {what}")


def _clear(cache: folder.Folder) -> None:
    print(f"Removed {_total(cache.clear())}, from {cache.path}.")
