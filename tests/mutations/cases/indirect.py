"""State reached indirectly."""

import contextvars
import os
import threading

from ..models import Holder, call, item_setter, setter, times_gain
from ..registry import case


@case
def property_reads_hidden_state():
    """A property reads a list that is not part of the object."""
    hidden = [2]

    class View:
        @property
        def gain(self):
            return hidden[0]

    return Holder(View(), times_gain), call, item_setter(hidden, 0, 3)


@case
def getattr_reads_hidden_state():
    """__getattr__ reads a dict that is not part of the object."""
    hidden = {"gain": 2}

    class View:
        def __getattr__(self, name):
            if name in hidden:
                return hidden[name]
            raise AttributeError(name)

    return Holder(View(), times_gain), call, item_setter(hidden, "gain", 3)


@case
def contextvar_set():
    """A context variable is set."""
    var = contextvars.ContextVar("gain", default=2)
    return lambda x: x * var.get(), call, lambda: var.set(3)


@case
def thread_local_assigned():
    """A thread-local attribute is assigned."""
    local = threading.local()
    local.gain = 2
    return Holder(local, times_gain), call, setter(local, "gain", 3)


@case
def environ_item():
    """An environment variable read through os.environ changes."""
    os.environ["CASE_GAIN"] = "2"

    def fn(x):
        return x * int(os.environ["CASE_GAIN"])

    return fn, call, item_setter(os.environ, "CASE_GAIN", "3")


@case
def environ_getenv():
    """An environment variable read through os.getenv changes."""
    os.environ["CASE_GAIN"] = "2"

    def fn(x):
        return x * int(os.getenv("CASE_GAIN", "1"))

    return fn, call, item_setter(os.environ, "CASE_GAIN", "3")


@case
def environ_variable_appears():
    """An environment variable that was unset is set."""
    return (
        lambda x: x * int(os.environ.get("CASE_GAIN", "2")),
        call,
        item_setter(os.environ, "CASE_GAIN", "3"),
    )


@case
def environ_getenv_appears():
    """The same, read through os.getenv."""
    return lambda x: x * int(os.getenv("CASE_GAIN", "2")), call, item_setter(os.environ, "CASE_GAIN", "3")


@case
def environ_membership():
    """An environment variable that is tested with `in` is set."""
    return lambda x: x + ("CASE_GAIN" in os.environ), call, item_setter(os.environ, "CASE_GAIN", "3")


@case
def environ_variable_removed():
    """An environment variable read through os.getenv is removed."""
    os.environ["CASE_GAIN"] = "3"
    return lambda x: x * int(os.getenv("CASE_GAIN", "2")), call, lambda: os.environ.pop("CASE_GAIN")
