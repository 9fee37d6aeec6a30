"""What `isinstance` and `issubclass` say."""

import abc
import typing

import torch

from ..models import Config, Holder, call, setter
from ..registry import case, harmless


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


@typing.runtime_checkable
class Weighted(typing.Protocol):
    gain: object

    def reset(self): ...


def protocol_holder(**members):
    subject = type("Subject", (torch.nn.Module,), {})()
    vars(subject).update(members)
    return subject, Holder(subject, lambda x, s: x * (1 + isinstance(s, Weighted)))


@harmless
def protocol_gains_one_of_two_members():
    """The other is still missing."""
    subject, holder = protocol_holder()
    return holder, call, lambda: vars(subject).update(gain=1)


@case
def protocol_gains_both_members():
    """They are put on the instance."""
    subject, holder = protocol_holder()
    return holder, call, lambda: vars(subject).update(gain=1, reset=print)


@harmless
def protocol_data_member_becomes_none():
    """Only a method counts as absent when it is None."""
    subject, holder = protocol_holder(gain=1, reset=print)
    return holder, call, lambda: vars(subject).update(gain=None)


@case
def protocol_member_deleted():
    """It was on the instance."""
    subject, holder = protocol_holder(gain=1, reset=print)
    return holder, call, lambda: vars(subject).pop("gain")
