"""The cache on disk: saves each entry with all of its guards, and loads it in a later process.

Guards know objects by address. On disk each address becomes a way to find the object again (`locations`) and
a description of it (`descriptions`). Loading finds the live objects, compares the descriptions, and then
checks every guard. `visits` is the way in. Importing this package, or `folder`, does not import PyTorch.
"""

import contextlib
import functools
import importlib
import math
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tripguard._dynamo.hooks.attachment import Attachment
from tripguard._warnings import warn_once

if TYPE_CHECKING:
    from tripguard._dynamo.saving.context import Wording
    from tripguard._dynamo.saving.visits import Visit

visit: "Callable[..., Visit | None] | None" = None
"""While a folder is in use: `visits.visit`, for that folder."""
_observing: weakref.WeakSet[Attachment] = weakref.WeakSet()


def _most_bytes() -> int:
    text = os.environ.get("TRIPGUARD_CACHE_MB") or "2048"
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return int(float(text) * 2**20)
    raise ValueError(f"TRIPGUARD_CACHE_MB must be a number above 0, not {text!r}")


def _attach(attachment: Attachment, strict: bool) -> None:
    """Patch PyTorch for saving, once. Raises ValueError, with the reason, if entries cannot be saved."""
    if not attachment.applies("saving"):
        raise ValueError("it needs PyTorch 2.14 or later")
    if not strict:
        raise ValueError("it needs the strict guards")
    if attachment not in _observing:
        _observing.add(attachment)
        attachment.attach("saving", lambda it: importlib.import_module(".visits", __name__).install(it))
    if reason := attachment.why_off("saving"):
        raise ValueError(reason)


def start(path: str, attachment: Attachment, strict: bool, wording: Callable[[], "Wording"]) -> None:
    """Use this folder from now on, or else warn. Nothing is imported or attached until then."""
    global visit
    from tripguard._dynamo.saving.folder import Folder

    try:
        _attach(attachment, strict)
        (folder := Folder(Path(path).resolve(), _most_bytes())).open()
    except (OSError, ValueError) as error:
        warn_once(f"Tripguard runs without its cache in {path}: {error}.", stacklevel=4)
        return
    from tripguard._dynamo.saving import context, visits

    visit = functools.partial(
        visits.visit, context.DiskCache(folder, wording(), attachment.is_on("resuming"))
    )


def stop() -> None:
    global visit
    visit = None
