"""What `isinstance` and `issubclass` say."""

import abc
import typing

from ..models import (
    Config,
    Holder,
    call,
    setter,
)
from ..registry import case


@case
def protocol_member_appears():
    """An object gains the attribute that makes it satisfy a runtime protocol."""

    @typing.runtime_checkable
    class Biased(typing.Protocol):
        bias: int

    cfg = Config()
    m = Holder(cfg, lambda x, s: x.cos() if isinstance(s, Biased) else x.sin())
    return m, call, setter(cfg, "bias", 1)


@case
def instancecheck_reads_attribute():
    """An attribute changes that a metaclass's __instancecheck__ reads."""

    class Meta(type):
        def __instancecheck__(cls, value):
            return value.gain > 2

    loud, cfg = Meta("Loud", (), {}), Config()
    return Holder(cfg, lambda x, s: x + isinstance(s, loud)), call, setter(cfg, "gain", 3)


@case
def protocol_method_appears_on_class():
    """A class gains the method that makes it satisfy a runtime protocol."""

    @typing.runtime_checkable
    class Resettable(typing.Protocol):
        def reset(self): ...

    m = Holder(Config(), lambda x, s: x + isinstance(s, Resettable))
    return m, call, setter(Config, "reset", lambda self: None)


@case
def abc_registered_for_isinstance():
    """A class is registered with the abstract class that isinstance asks about."""
    kind = abc.ABCMeta("Kind", (), {})
    return Holder(Config(), lambda x, s: x + isinstance(s, (int, kind))), call, lambda: kind.register(Config)


@case
def abc_registered_for_issubclass():
    """A class is registered with the abstract class that issubclass asks about."""
    kind = abc.ABCMeta("Kind", (), {})
    return Holder(Config, lambda x, s: x + issubclass(s, kind)), call, lambda: kind.register(Config)


@case
def abc_registered_for_match():
    """A class is registered with the abstract class that a match statement names."""
    kind = abc.ABCMeta("Kind", (), {})

    def rule(x, state):
        match state:
            case kind():
                return x + 1
        return x - 1

    return Holder(Config(), rule), call, lambda: kind.register(Config)
