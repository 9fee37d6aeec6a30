"""ObjectNames."""

import enum
import typing

from torch import nn

from ..models import Config, Holder, Net, applied, call, gain_or_one, setter, times_gain
from ..registry import case


@case
def class_reassigned():
    """A submodule's __class__ is reassigned."""
    m = Net()
    return m, call, setter(m.act, "__class__", nn.Sigmoid)


@case
def class_attribute_on_base():
    """An attribute inherited from a base class changes."""

    class Base:
        gain = 2

    class Child(Base):
        pass

    return Holder(Child(), times_gain), call, setter(Base, "gain", 3)


@case
def class_attribute_overridden():
    """A subclass gains an attribute that it used to inherit."""

    class Base:
        gain = 2

    class Child(Base):
        pass

    return Holder(Child(), times_gain), call, setter(Child, "gain", 3)


@case
def class_attribute_equal_on_two_classes():
    """Two classes have an attribute of equal name and value, and one changes."""

    class Encoder:
        gain = 2

    class Decoder:
        gain = 2

    m = Holder([Encoder(), Decoder()], lambda x, s: x * s[0].gain + s[1].gain)
    return m, call, setter(Decoder, "gain", 3)


@case
def class_attribute_after_many_writes():
    """A class attribute changes on a class that is written to all the time."""

    class Stats:
        gain = 2
        calls = 0

    def run(f):
        for _ in range(200):
            Stats.calls += 1
        return call(f)

    return lambda x: x * Stats.gain, run, setter(Stats, "gain", 3)


@case
def class_method_replaced():
    """A method of a plain class is replaced."""
    return Holder(Config(), applied), call, setter(Config, "apply", lambda self, x: x - 1)


@case
def class_forward_replaced():
    """The forward of a user-defined submodule class is replaced."""
    return nn.Sequential(Net()), call, setter(Net, "forward", lambda self, x: x - 1)


@case
def class_call_added():
    """A submodule's class gains a __call__ of its own."""
    return nn.Sequential(Net()), call, setter(Net, "__call__", lambda self, x: x - 1)


@case
def class_property_replaced():
    """A property is replaced by another."""

    class Computed:
        @property
        def gain(self):
            return 2

    new = property(lambda self: 3)
    return Holder(Computed(), times_gain), call, setter(Computed, "gain", new)


@case
def class_property_hides_attribute():
    """A new property takes precedence over an instance attribute."""
    return Net(), call, setter(Net, "gain", property(lambda self: 3))


def group():
    class Base:
        gain = 2

        def apply(self, x):
            return x * 2

    class Middle(Base):
        pass

    class Child(Middle):
        def apply(self, x):
            return super().apply(x) + 1

    return Base, Middle, Child


@case
def class_method_overridden():
    """A subclass gains a method that it used to inherit."""
    _, middle, _ = group()
    return Holder(middle(), applied), call, setter(middle, "apply", lambda self, x: x - 1)


@case
def class_override_deleted():
    """An override is deleted."""
    *_, child = group()
    return Holder(child(), applied), call, lambda: delattr(child, "apply")


@case
def class_override_with_other_closure():
    """A subclass gains a method with the code of the inherited one, and another closure."""

    def method(gain):
        return lambda self, x: x * gain

    base, middle, _ = group()
    base.apply = method(2)
    return Holder(middle(), applied), call, setter(middle, "apply", method(3))


@case
def class_super_target_added():
    """A class in the middle gains the method that super() used to find above it."""
    _, middle, child = group()
    return Holder(child(), applied), call, setter(middle, "apply", lambda self, x: x - 1)


@case
def class_bases_replaced():
    """A class is given another base."""
    _, middle, _ = group()
    return (
        Holder(middle(), applied),
        call,
        setter(middle, "__bases__", (type("Other", (), {"apply": lambda s, x: -x}),)),
    )


@case
def class_bases_change_isinstance():
    """A class stops being a subclass of the one that isinstance asks about."""
    base, middle, _ = group()
    m = Holder(middle(), lambda x, s: x + isinstance(s, base))
    return m, call, setter(middle, "__bases__", (type("Other", (), {}),))


@case
def class_classmethod_replaced():
    """A class method that is called on an instance is replaced."""
    Config.apply = classmethod(lambda cls, x: x * 2)
    return Holder(Config(), applied), call, setter(Config, "apply", classmethod(lambda cls, x: x - 1))


@case
def class_classmethod_overridden():
    """A subclass gains a class method that is called on the class."""
    base, middle, _ = group()
    base.apply = classmethod(lambda cls, x: x * 2)
    return Holder(middle, applied), call, setter(middle, "apply", classmethod(lambda cls, x: x - 1))


@case
def class_staticmethod_overridden():
    """A subclass gains a static method."""
    base, middle, _ = group()
    base.apply = staticmethod(lambda x: x * 2)
    return Holder(middle(), applied), call, setter(middle, "apply", staticmethod(lambda x: x - 1))


@case
def class_method_becomes_static():
    """A method keeps its function but stops receiving the instance."""

    def count(*args):
        return args[-1] * len(args)

    Config.apply = count
    return Holder(Config(), applied), call, setter(Config, "apply", staticmethod(count))


@case
def class_init_replaced():
    """A class that the code instantiates gets another __init__."""
    return (
        lambda x: Config().apply(x),
        call,
        setter(Config, "__init__", lambda self: setattr(self, "gain", 5)),
    )


@case
def class_init_defaults_replaced():
    """The defaults of the __init__ of a class that the code instantiates are replaced."""
    return lambda x: Config().apply(x), call, setter(Config.__init__, "__defaults__", (5,))


@case
def class_method_of_temporary_replaced():
    """A method is replaced that the code calls on an object of its own making."""
    return lambda x: Config().apply(x), call, setter(Config, "apply", lambda self, x: x - 1)


@case
def class_closure_of_temporary_rebound():
    """A closure variable changes in a method that the code calls on an object of its own making."""
    gain = 2

    class Scale:
        def apply(self, x):
            return x * gain

    def mutate():
        nonlocal gain
        gain = 3

    return lambda x: Scale().apply(x), call, mutate


@case
def class_new_added():
    """A class that the code instantiates gains a __new__."""
    other = Config(7)

    class Plain:
        gain = 2

    return lambda x: x * Plain().gain, call, setter(Plain, "__new__", staticmethod(lambda cls: other))


@case
def class_builtin_forward_replaced():
    """The forward of one of PyTorch's layers is replaced."""
    return Net(), call, setter(nn.Tanh, "forward", lambda self, x: x - 1)


@case
def class_call_impl_replaced():
    """Module._call_impl is overridden for one class."""
    return Net(), call, setter(nn.Tanh, "_call_impl", lambda self, x: x - 1)


@case
def class_property_hides_parameter():
    """A new property takes precedence over a parameter."""
    return Net(), call, setter(nn.Linear, "bias", property(lambda self: None))


@case
def class_attribute_hides_buffer():
    """A new class attribute takes precedence over a buffer."""
    return Net(), call, setter(Net, "shift", 7)


@case
def class_getattr_replaced():
    """A class gets another __getattr__."""

    class View:
        def __getattr__(self, name):
            if name == "gain":
                return 2
            raise AttributeError(name)

    def other(self, name):
        if name == "gain":
            return 3
        raise AttributeError(name)

    return Holder(View(), times_gain), call, setter(View, "__getattr__", other)


@case
def class_getattribute_added():
    """A module's class gains a __getattribute__."""

    def intercept(self, name):
        return 7 if name == "gain" else object.__getattribute__(self, name)

    return Net(), call, setter(Net, "__getattribute__", intercept)


@case
def class_in_closure_exchanged():
    """A closure variable that holds a class is given another."""
    base, middle, wanted = group()
    state = middle()

    def mutate():
        nonlocal wanted
        wanted = base

    return lambda x: x + isinstance(state, wanted), call, mutate


@case
def metaclass_method_replaced():
    """A method of a metaclass is replaced."""

    class Meta(type):
        def apply(cls, x):
            return x * 2

    return Holder(Meta("Made", (), {}), applied), call, setter(Meta, "apply", lambda cls, x: x - 1)


@case
def metaclass_getattr_overtaken():
    """A class gains an attribute that its metaclass's __getattr__ used to supply."""

    class Meta(type):
        def __getattr__(cls, name):
            if name == "gain":
                return 2
            raise AttributeError(name)

    made = Meta("Made", (), {})
    return Holder(made, times_gain), call, setter(made, "gain", 3)


@case
def class_attribute_ends_attribute_error():
    """A class gains an attribute whose absence the code used to catch."""
    return Holder(Config, gain_or_one), call, setter(Config, "gain", 3)


@case
def enum_method_replaced():
    """A method of an enum is replaced."""

    class Mode(enum.Enum):
        FAST = 1

        def apply(self, x):
            return x * 2

    return Holder(Mode.FAST, applied), call, setter(Mode, "apply", lambda self, x: x - 1)


@case
def namedtuple_method_replaced():
    """A method of a named tuple is replaced."""

    class Pair(typing.NamedTuple):
        gain: int

        def apply(self, x):
            return x * self.gain

    return Holder(Pair(2), applied), call, setter(Pair, "apply", lambda self, x: x - 1)
