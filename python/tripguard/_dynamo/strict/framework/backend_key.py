"""Adds what rules know of a graph to the key under which AOTAutograd caches it.

That key is made of the graph's text. A graph that is compiled again, because something that it calls has
changed, has the same text, and would get the old code back from the cache.
"""

import contextlib
import uuid
from typing import Any

from tripguard._dynamo.assumptions import assumed
from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._objects.fingerprints import digest

_UNIQUE = "aunique"


def add(text: str) -> None:
    assumed().backend_key.texts.add(text)


def require(*, may_be_shared: bool) -> None:
    """AOTAutograd keeps a record only for a graph with a cache key.

    Give an uncacheable graph a random key, so that it never hits.
    """
    key = assumed().backend_key
    key.is_required, key.may_be_shared = True, may_be_shared


def is_unique(key: str) -> bool:
    return key.startswith(_UNIQUE)


def _with_additions(original: Any, *args: Any, **kwargs: Any) -> tuple[str, Any]:
    wanted = assumed().backend_key
    # PyTorch has a switch for this, but 2.14 draws that key from a generator which programs seed.
    with contextlib.suppress(Exception) if wanted.is_required else contextlib.nullcontext():
        if wanted.may_be_shared:
            key, explanation = original(*args, **kwargs)
            wanted.awaits_record.append(True)
            return (key[0] + digest(key, sorted(wanted.texts)) if wanted.texts else key), explanation
    return f"{_UNIQUE}{uuid.uuid4().hex}", []


def install(patches: Patches) -> None:
    patches.around(manifest.BACKEND_KEY, _with_additions)
