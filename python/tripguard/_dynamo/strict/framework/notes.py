"""What one compilation relied on, written down while Dynamo traces.

Notes hold sources, names and classes, but no user objects: a failed compilation may linger until
the next garbage collection.
"""

import collections
from typing import Any

from torch._dynamo import symbolic_convert
from torch._guards import TracingContext

Notes = dict[str, dict[Any, Any]]

_ATTRIBUTE = "_tripguard_notes"


def tracer() -> Any:
    """The translator of the frame that this thread is compiling, if any."""
    return getattr(symbolic_convert.tls, "current_tx", None)


def topic(name: str) -> dict[Any, Any]:
    """The current compilation's notes on a topic. Outside a compilation, a dict that nobody reads."""
    try:
        known: dict[Any, Any] = getattr(symbolic_convert.tls.current_tx.output, _ATTRIBUTE)[name]
    except (AttributeError, KeyError):
        tx = tracer()
        known = {} if tx is None else vars(tx.output).setdefault(_ATTRIBUTE, {}).setdefault(name, {})
    return known


def note(name: str, key: object) -> None:
    """Record `key` under a topic, with the place in the user's code that first relied on it."""
    known = topic(name)
    if key not in known:
        known[key] = TracingContext.extract_stack()


def unseen(reason: str) -> None:
    """Say that the trace relies on something that no guard can see. An audit names the function for it."""
    if tx := tracer():
        vars(tx.output).setdefault("_tripguard_unseen", {})[reason] = None


def of(output: Any) -> Notes:
    """Those of a trace that has ended."""
    return collections.defaultdict(dict, vars(output).get(_ATTRIBUTE, {}))


def take(output: Any) -> Notes:
    notes: Notes = vars(output).pop(_ATTRIBUTE, {})
    return notes
