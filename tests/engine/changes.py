"""Every way in which Python can change what a guard has read.

A change takes the trial and an object of its kind. It may return a function that undoes it.
"""

import functools
import gc
import operator
import types
from typing import NamedTuple

from .graphs import GETTER_CODE, KEYS, NAMES, Collider, fall_back


class Change(NamedTuple):
    kinds: tuple[str, ...]
    make: types.FunctionType


CHANGES = {}


def change(*kinds, table=CHANGES):
    def register(function):
        table[function.__name__] = Change(kinds, function)
        return function

    return register


def rewrite(trial, get, put):
    """Put another value in one place: a look-alike at the freed address, an alias, or anything."""
    roll = trial.random.random()
    if roll < 0.25:
        make = trial.graphs.blueprint(get())
        put(None)
        put(make())
        return None
    old = get()
    put(trial.any_part() if roll < 0.35 else trial.graphs.value(2 if roll < 0.6 else 0))
    return lambda: put(old)


def rewrite_item(trial, container, key):
    return rewrite(trial, lambda: container[key], functools.partial(operator.setitem, container, key))


def rewrite_attribute(trial, holder, name):
    return rewrite(trial, lambda: getattr(holder, name), functools.partial(setattr, holder, name))


def assign(holder, name, value):
    old = getattr(holder, name)
    setattr(holder, name, value)
    return lambda: setattr(holder, name, old)


def restoring(container):
    """Undoes any change to a dict, list or set."""
    old = container.copy()

    def restore():
        container.clear()
        (container.update if hasattr(container, "update") else container.extend)(old)

    return restore


@change("dict", "ordered")
def dict_item(trial, target):
    return rewrite_item(trial, target, trial.random.choice(list(target)))


@change("dict", "ordered")
def dict_keys(trial, target):
    key, value, undo = trial.random.choice(KEYS), trial.graphs.leaf(), restoring(target)
    match trial.random.randrange(5):
        case 0:
            target.setdefault(key, value)
        case 1:
            target.popitem()
        case 2:
            target[key] = target.pop(key, value)
        case 3:
            target |= {key: value}
        case _:
            del target[trial.random.choice(list(target))]
    return undo


@change("dict", "ordered")
def dict_cleared_and_cloned(trial, target):
    undo = restoring(target)
    target.clear()
    trial.compare()
    target.update(trial.graphs.dict(0))
    return undo


@change("dict")
def dict_key_of_another_type(trial, target):
    undo = restoring(target)
    collider = Collider(trial.random.choice(NAMES), trial.random.random() < 0.5)
    target[trial.random.choice((1.0, True, collider, collider))] = trial.graphs.leaf()
    return undo


@change("ordered")
def move_to_end(trial, target):
    key, *_ = target
    target.move_to_end(key)
    return lambda: target.move_to_end(key, last=False)


@change("instance", "slotted", "module")
def attribute(trial, target):
    return rewrite_attribute(trial, target, trial.random.choice(NAMES))


@change("instance")
def attribute_behind_a_getter(trial, target):
    store = vars(target).get("store")
    if type(store) is dict:
        return trial.random.choice((dict_item, dict_keys))(trial, store)
    return rewrite_attribute(trial, target, "z")


def _store_often(target, values):
    for value in values:
        target.a = value


@change("instance", "slotted")
def attribute_by_specialised_bytecode(trial, target):
    old = target.a
    store = types.FunctionType(_store_often.__code__.replace(), {})
    store(target, [old] * 20 + [trial.graphs.leaf()])
    return lambda: store(target, [old])


@change("instance", "slotted", "module")
def attribute_added_or_deleted(trial, target):
    name = trial.random.choice(NAMES)
    if trial.random.random() < 0.5:
        setattr(target, name, trial.graphs.leaf())
        return lambda: delattr(target, name)
    old = getattr(target, name)
    delattr(target, name)
    return lambda: setattr(target, name, old)


@change("module")
def module_getattr(trial, target):
    target.__getattr__ = lambda name: 0.5
    return lambda: delattr(target, "__getattr__")


@change("instance", "slotted")
def instance_class(trial, target):
    graphs = trial.graphs
    classes = graphs.slotted if type(target) in graphs.slotted else graphs.classes
    return assign(target, "__class__", trial.random.choice(classes))


@change("instance")
def instance_dict(trial, target):
    make = trial.graphs.blueprint(vars(target))
    if trial.random.random() < 0.5:
        return assign(target, "__dict__", make())
    del target.__dict__
    target.__dict__ = make()
    return None


def _set_on_class(kind, name, value):
    had, old = name in vars(kind), vars(kind).get(name)
    type.__setattr__(kind, name, value)
    return lambda: type.__setattr__(kind, name, old) if had else type.__delattr__(kind, name)


def _ancestor(trial, kind):
    """The class or one of its bases, if the graphs made it."""
    made = tuple(trial.graphs.metaclasses)
    return trial.random.choice([it for it in kind.__mro__ if isinstance(it, made)])


@change("class")
def class_or_base_attribute(trial, target):
    value = trial.graphs.class_attribute(1)
    return _set_on_class(_ancestor(trial, target), trial.random.choice(NAMES), value)


@change("class")
def class_attribute_deleted(trial, target):
    kind, name = _ancestor(trial, target), trial.random.choice(NAMES)
    old = vars(kind)[name]
    delattr(kind, name)
    return lambda: setattr(kind, name, old)


@change("class")
def class_special_method(trial, target):
    name, method = trial.random.choice(
        (
            ("__getattr__", fall_back),
            ("__getattr__", lambda self, name: 0.5),
            ("__getattribute__", object.__getattribute__),
            ("__get__", lambda self, instance, owner=None: 1.5),
            ("aliases", {"b": "c"}),
        )
    )
    return _set_on_class(_ancestor(trial, target), name, method)


@change("class")
def class_bases(trial, target):
    return assign(_ancestor(trial, target), "__bases__", (trial.random.choice(trial.graphs.bases),))


@change("class")
def class_rewritten_until_it_has_no_tag(trial, target):
    kind = _ancestor(trial, target)
    for count in range(1100 if trial.random.random() < 0.1 else 1):
        kind.count = count
        assert kind.count == count  # a lookup gives it a new tag
    return class_or_base_attribute(trial, kind)


@change("class")
def metaclass_attribute(trial, target):
    metaclass = type(_ancestor(trial, target))
    return _set_on_class(metaclass, trial.random.choice(NAMES), trial.graphs.class_attribute())


@change("class")
def class_of_a_class(trial, target):
    trial.graphs.metaclasses[1].a = property(lambda cls: 1000)
    return assign(_ancestor(trial, target), "__class__", trial.random.choice(trial.graphs.metaclasses))


@change("class")
def class_name(trial, target):
    return assign(_ancestor(trial, target), "__name__", "Name" + str(trial.random.randrange(2)))


@change("class")
def property_getter(trial, target):
    found = [it for it in vars(_ancestor(trial, target)).values() if type(it) is property]
    descriptor = trial.random.choice(found)
    getter = descriptor.fget
    match trial.random.randrange(4):
        case 0:
            descriptor.__init__(trial.graphs.getter())
            return lambda: descriptor.__init__(getter)
        case 1:
            return function_code(trial, getter)
        case 2:
            return cell(trial, getter.__closure__[0])
    return rewrite_item(trial, trial.graphs.globals, "setting")


def _made(trial, function):
    """The functions of these modules outlive a trial, so they are left alone."""
    if function.__globals__ is not trial.graphs.globals:
        raise LookupError
    return function


@change("function")
def function_code(trial, target):
    return assign(_made(trial, target), "__code__", trial.random.choice(GETTER_CODE).replace())


@change("function")
def function_defaults(trial, target):
    return assign(_made(trial, target), "__defaults__", trial.random.choice((None, trial.graphs.tuple(0))))


@change("function")
def function_kwdefaults(trial, target):
    if trial.random.random() < 0.5:
        return rewrite_item(trial, _made(trial, target).__kwdefaults__, "a")
    return assign(_made(trial, target), "__kwdefaults__", trial.random.choice((None, trial.graphs.dict(0))))


@change("cell")
def cell(trial, target):
    if trial.random.random() < 0.2:
        old = target.cell_contents
        del target.cell_contents
        return lambda: setattr(target, "cell_contents", old)
    return rewrite_attribute(trial, target, "cell_contents")


@change("list", "deque")
def sequence_item(trial, target):
    return rewrite_item(trial, target, trial.random.randrange(len(target)))


@change("list", "deque")
def sequence_shape(trial, target):
    undo = restoring(target)
    match trial.random.randrange(5):
        case 0:
            target.append(trial.graphs.leaf())
        case 1:
            target.pop()
        case 2:
            target.reverse()
        case 3:
            target.clear()
        case _:  # the same size, in another buffer
            target.extend([None] * 40)
            for _ in range(40):
                target.pop()
    return undo


@change("list", "tuple")
def expected_list(trial, _target):
    target = trial.random.choice(trial.description.expected_lists)
    return trial.random.choice((sequence_item, sequence_shape))(trial, target)


@change("set")
def set_members(trial, target):
    undo = restoring(target)
    target.pop()
    if trial.random.random() < 0.7:
        target.add(trial.random.choice(KEYS))
    return undo


@change("instance", "slotted")
def root_replaced(trial, _target):
    make = trial.graphs.blueprint(trial.scope["x"])
    trial.scope["x"] = None
    trial.scope["x"] = make()


@change("class", "weakref")
def garbage_collected(trial, _target):
    """Frees the classes that are no longer used, whose addresses new classes then take."""
    classes = trial.graphs.classes
    index = trial.random.randrange(2)
    classes[index] = None
    gc.collect()
    classes[index] = trial.graphs.new_class()
