"""Adds what rules know of a graph to the key under which AOTAutograd caches it.

That key is made of the graph's text. A graph that is compiled again, because something that it calls has
changed, has the same text, and would get the old code back from the cache.
"""

import uuid
from typing import Any

import torch

from tripguard._dynamo.hooks import manifest
from tripguard._dynamo.hooks.patches import Patches
from tripguard._dynamo.strict.framework import notes
from tripguard._engine.digests import digest


def add(text: str | None) -> None:
    """None stands for something that another process could not recognise, so that the cache is not used."""
    notes.topic("backend key")[text] = None


def clear() -> None:
    notes.topic("backend key").clear()


def _with_additions(original: Any, *args: Any, **kwargs: Any) -> tuple[str, Any]:
    key, explanation = original(*args, **kwargs)
    texts = notes.topic("backend key")
    if None in texts and torch._functorch.config.bypass_autograd_cache_key:  # it wants a key all the same
        return key[0] + uuid.uuid4().hex, explanation
    if None in texts:
        raise manifest.BACKEND_KEY.owner().BypassAOTAutogradCache("the graph relies on an object's identity")
    return (key[0] + digest(key, sorted(texts)) if texts else key), explanation


def install(patches: Patches) -> None:
    patches.around(manifest.BACKEND_KEY, _with_additions)
