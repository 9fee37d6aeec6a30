"""The cache on disk: saves each entry with all of its guards, and loads it in a later process.

Guards know objects by address. On disk each address becomes a way to find the object again (`locations`) and
a description of it (`descriptions`). Loading finds the live objects, compares the descriptions, and then
checks every guard. `visits` is the way in. Importing this package, or `folder`, does not import PyTorch.
"""

import functools
import importlib
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from tripguard._dynamo.hooks.attachment import Attachment
from tripguard._dynamo.saving import options
from tripguard._dynamo.saving.errors import FrozenError
from tripguard._warnings import warn_once

if TYPE_CHECKING:
    from tripguard._dynamo.saving.context import Wording
    from tripguard._dynamo.saving.folder import Folder
    from tripguard._dynamo.saving.visits import Visit

visit: "Callable[..., Visit | None] | None" = None
"""While a folder is in use: `visits.visit`, for that folder."""
_observing: weakref.WeakSet[Attachment] = weakref.WeakSet()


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


def _folder_for(wanted: options.Options) -> "Folder":
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    from tripguard._dynamo.saving.folder import Folder
    from tripguard._dynamo.saving.mirror import Mirror
    from tripguard._objects.fingerprints import digest

    location, most_bytes, key = wanted.location, options.most_bytes(), options.key()
    if not options.is_url(location):
        return Folder(Path(location).resolve(), most_bytes, key, wanted.is_read_only)
    local = os.environ.get("TRIPGUARD_CACHE_LOCAL") or f"{cache_dir()}/tripguard/{digest(location)[:16]}"
    patience, uploads = options.seconds_for_a_store(), not wanted.is_read_only
    return Mirror(Path(local).expanduser().resolve(), most_bytes, key, location, patience, uploads)


def start(
    wanted: options.Options, attachment: Attachment, strict: bool, wording: Callable[[], "Wording"]
) -> None:
    """Use this cache from now on, or else warn. Nothing is imported or attached until then."""
    global visit
    try:
        _attach(attachment, strict)
        seconds = options.seconds_for_a_compile()
        (folder := _folder_for(wanted)).open()
    except (OSError, ValueError) as error:
        where = options.shown(wanted.location)
        if wanted.is_frozen:
            raise FrozenError(f"the frozen cache in {where} cannot be used: {error}") from None
        warn_once(f"Tripguard runs without its cache in {where}: {error}.", stacklevel=4)
        return
    from tripguard._dynamo.saving import context, visits

    cache = context.DiskCache(folder, wording(), attachment.is_on("resuming"), wanted.is_frozen, seconds)
    visit = functools.partial(visits.visit, cache)


def stop() -> None:
    global visit
    visit = None
