"""Adds what rules know of a graph to the key under which AOTAutograd caches it.

That key is made of the graph's text. A graph that is compiled again, because something that it calls has
changed, has the same text, and would get the old code back from the cache.
"""

import contextlib
import uuid
from typing import Any

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.strict.framework import notes
from tripguard._engine.digests import digest

_UNIQUE = "aunique"


def add(text: str | None) -> None:
    """None stands for something that another process could not recognise, so that the cache is not used."""
    notes.topic("backend key")[text] = None


def clear() -> None:
    notes.topic("backend key").clear()


def insist(*, may_be_shared: bool) -> None:
    """Give the graph a key even if it cannot be cached, or may not: one that no other will ever have."""
    notes.topic("backend key wanted")["may be shared"] = may_be_shared


def is_unique(key: str) -> bool:
    return key.startswith(_UNIQUE)


def _with_additions(original: Any, *args: Any, **kwargs: Any) -> tuple[str, Any]:
    wanted = notes.topic("backend key wanted")
    # PyTorch has a switch for this, but 2.14 draws that key from a generator which programs seed.
    with contextlib.suppress(Exception) if wanted else contextlib.nullcontext():
        if wanted.get("may be shared", True):
            return _shared_key(*original(*args, **kwargs))
    return f"{_UNIQUE}{uuid.uuid4().hex}", []


def _shared_key(key: str, explanation: Any) -> tuple[str, Any]:
    texts = notes.topic("backend key")
    if None in texts:
        raise manifest.BACKEND_KEY.owner().BypassAOTAutogradCache("the graph relies on an object's identity")
    return (key[0] + digest(key, sorted(texts)) if texts else key), explanation


def install(patches: Patches) -> None:
    patches.around(manifest.BACKEND_KEY, _with_additions)
