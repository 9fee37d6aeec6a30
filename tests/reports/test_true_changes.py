"""Each reported change is a real difference between two calls.

A seed gives two worlds: the arguments, the module and the globals of a call. The first is compiled, and
the second is refused. Each change's source is then evaluated as Python in both, and compared with its text.
"""

import ast
import collections
import functools
import math
import random
import re
import types

import pytest

import tripguard

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.usefixtures("enabled")

NAMES = ["keep", "use_cache", "mask", "scale", "mode"]
CONSTANTS = [None, True, False, 0, 1, 2, 7, 0.5, 1.0, "a", "bc"]
LAYOUTS = ["plain", "transposed", "rows of more", "columns of more", "reshaped", "expanded"]


def moved(pairs):
    """An OrderedDict whose order is not that in which its keys were added."""
    pairs = dict(pairs)
    table = collections.OrderedDict((key, pairs[key]) for key in sorted(pairs))
    for key in pairs:
        table.move_to_end(key)
    return table


CONTAINERS = {"list": list, "tuple": tuple, "dict": dict, "ordered": collections.OrderedDict, "moved": moved}

PROGRAM = """
def use(total, value):
    if isinstance(value, torch.Tensor):
        return total + value.sum()
    if isinstance(value, dict):
        for key, item in value.items():
            total = use(total, item) + len(key)
    elif isinstance(value, (list, tuple)):
        for item in value:
            total = use(total, item)
    elif isinstance(value, set):
        total = total + (1 in value) + len(value)
    elif isinstance(value, str):
        total = total + len(value)
    elif value:
        total = total + 1
    return total

def run(self, *args, **kwargs):
    total = use(use(use(torch.zeros(()), args), kwargs), SETTING)
    return use(use(total, self.option), getattr(self, "extra", None))
"""


# A recipe is plain data, so that both worlds can be built afresh: a pair of a tag and the parts.


def tensor_recipe(rng):
    shape = rng.choice([(1,), (3,), (1, 4), (2, 3), (3, 1), (5, 4), (0, 2)])
    return "tensor", [shape, rng.choice(LAYOUTS), rng.choice(["float32"] * 4 + ["float64"])]


def recipe(rng, depth=2, tag=None):
    tag = tag or rng.choice(["constant", "constant", "tensor", "set", *(CONTAINERS if depth else ())])
    if tag == "tensor":
        return tensor_recipe(rng)
    if tag == "constant":
        return tag, rng.choice(CONSTANTS)
    if tag == "set":
        return tag, rng.sample(range(5), rng.randrange(4))
    return tag, [(name, recipe(rng, depth - 1)) for name in rng.sample(NAMES, rng.randint(1, 3))]


def edited(rng, old, *, keeps_tag=False):
    tag, parts = old
    if tag == "tensor" and rng.random() < 0.8:
        index = rng.randrange(3)
        return tag, [*parts[:index], tensor_recipe(rng)[1][index], *parts[index + 1 :]]
    if tag not in CONTAINERS or (not keeps_tag and rng.random() < 0.1):
        return recipe(rng, 1, rng.choice([tag, None]))
    parts, unused = list(parts), [it for it in NAMES if it not in dict(parts)]
    how = rng.choice(["add", "remove", "shuffle", "inside", "inside"]) if parts else "add"
    if how == "add" and unused:
        parts.insert(rng.randint(0, len(parts)), (rng.choice(unused), recipe(rng, 0)))
    elif how == "remove":
        parts.pop(rng.randrange(len(parts)))
    elif how == "shuffle":
        rng.shuffle(parts)
    else:
        name, inner = parts[index := rng.randrange(len(parts))]
        parts[index] = name, edited(rng, inner)
    return tag, parts


def tensor(shape, layout, dtype):
    ones = functools.partial(torch.ones, dtype=getattr(torch, dtype))
    return {
        "plain": lambda: ones(shape),
        "transposed": lambda: ones(shape[::-1]).t(),
        "rows of more": lambda: ones(shape[0] + 2, *shape[1:])[2:],
        "columns of more": lambda: ones(*shape[:-1], shape[-1] + 3)[..., : shape[-1]],
        "reshaped": lambda: ones(shape).flatten().clone().view(shape),
        "expanded": lambda: ones(()).expand(shape),
    }[layout]()


def build(plan):
    tag, parts = plan
    if tag in ("list", "tuple"):
        return CONTAINERS[tag](build(it) for _, it in parts)
    if tag in CONTAINERS:
        return CONTAINERS[tag]((name, build(it)) for name, it in parts)
    return tensor(*parts) if tag == "tensor" else set(parts) if tag == "set" else parts


def world(plans, module):
    """The values by the names that the program has for them."""
    values = {name: build(it) for name, it in plans.items()}
    values["self"] = module
    module.option, extra = values.pop("option"), values.pop("extra")
    if extra is not None:
        module.extra = extra
    return values


class Model(torch.nn.Module):
    pass


def two_worlds(rng):
    first = {"args": recipe(rng, 1, "tuple"), "kwargs": recipe(rng, 2, "dict"), "SETTING": recipe(rng, 1)}
    first |= {"option": recipe(rng, 1), "extra": ("constant", rng.choice([None, 3]))}
    first["args"][1].append(("x", tensor_recipe(rng)))
    second = dict(first)
    for name in rng.choices(list(first), [4, 5, 1, 1, 1], k=rng.randint(2, 5)):
        second[name] = edited(rng, second[name], keeps_tag=name in ("args", "kwargs"))
    return world(first, Model()), world(second, Model())


MISSING = object()


def evaluate(source, values):
    if found := re.fullmatch(r"(.+) is a view", source):
        source = f"{found[1]}._base is not None"
    source = re.sub(r"^(.*)<member (\d+)>", r"list(\1)[\2]", source)
    try:
        return eval(source, {"torch": torch, "math": math, **values})
    except (LookupError, AttributeError):
        return MISSING


def reads_as(text, value):
    """Whether the text is true of the value."""
    if text == "absent" or value is MISSING:
        return text == "absent" and value is MISSING
    if text in ("present", "(as compiled)"):
        return True
    if text in ("not None", "empty"):
        return value is not None if text == "not None" else not value
    if text in ("a set", "a dict"):
        return isinstance(value, set if text == "a set" else dict)
    if text.startswith("a container of length "):
        return len(value) == int(text.split()[-1])
    if text.startswith("more than "):
        return value > int(text.split()[-1])
    if isinstance(value, type):
        return text == value.__name__
    if isinstance(value, torch.Tensor):
        return text == f"Tensor({str(value.dtype).removeprefix('torch.')}, {list(value.shape)})"
    if isinstance(value, list | tuple | dict) and not re.fullmatch(r"[-\w.'(), \[\]]*", repr(value)):
        return text[0] == repr(value)[0]  # nested values are abridged
    return text == repr(value) or ("Tensor(" in text and text[0] == repr(value)[0]) or "..." in text


def fits(text, extents):
    parts = re.findall(r"\d+|\*", text)
    return len(parts) == len(extents) and all(a in ("*", str(b)) for a, b in zip(parts, extents, strict=True))


def is_true(source, before, after, first, second):
    if found := re.fullmatch(r"order of (insertion into )?(.+)", source):
        old, new = (list(dict.keys(evaluate(found[2], it))) for it in (first, second))
        a, b = map(ast.literal_eval, after.split(" before "))
        return before == f"{b!r} before {a!r}" and old.index(b) < old.index(a) and new.index(a) < new.index(b)
    if source.endswith(" keeps its order"):
        old, new = (list(evaluate(source.removesuffix(" keeps its order"), it)) for it in (first, second))
        return [it for it in old if it in new] != [it for it in new if it in old]
    old, new = evaluate(source, first), evaluate(source, second)
    if source.endswith((".shape", ".stride()")):
        return fits(before, old) and fits(after, new) and not fits(before, new)
    if after.startswith("False, as "):
        operands = re.findall(r"(?:as|,) (\S+) = ([^,]+)", after)
        return old is True and new is False and all(reads_as(b, evaluate(a, second)) for a, b in operands)
    is_same = old is new or (type(old) is type(new) and repr(old) == repr(new))
    return reads_as(before, old) and reads_as(after, new) and not is_same


def changes_between(first, second, dynamic):
    program = types.ModuleType("__main__")
    program.torch = torch
    exec(PROGRAM, vars(program))
    step = torch.compile(program.run, backend="eager", dynamic=dynamic, fullgraph=True)
    try:
        with tripguard.no_recompiles():
            for values in (first, second):
                program.SETTING = values["SETTING"]
                step(values["self"], *values["args"], **values["kwargs"])
    except tripguard.RecompileError as error:
        return error.recompile.changes
    return ()


def check(seeds):
    kinds, untrue = collections.Counter(), []
    for seed in seeds:
        torch.compiler.reset()
        first, second = two_worlds(random.Random(seed))
        for change in changes_between(first, second, dynamic=seed % 2 == 1):
            kinds[change.kind] += 1
            for source in change.sources:
                try:
                    verdict = is_true(source, change.before, change.after, first, second)
                except Exception as error:
                    verdict = error
                if verdict is not True:
                    untrue.append(f"seed {seed}: {source}: {change.before} -> {change.after} ({verdict!r})")
    assert not untrue, "\n".join(untrue)
    return kinds


def test_each_change_is_a_real_difference():
    assert check(range(30)).keys() >= {"attribute", "length", "order", "type", "rank", "view"}


@pytest.mark.slow
def test_each_change_is_a_real_difference_for_many_seeds():
    assert check(range(30, 400))


@pytest.mark.parametrize(
    ("source", "before", "after"),
    [("kwargs['b']", "True", "1"), ("kwargs['a']", "1", "1"), ("kwargs['a']", "present", "absent")],
)
def test_the_check_refuses_what_did_not_happen(source, before, after):
    first, second = {"kwargs": {"a": 1, "b": True}}, {"kwargs": {"new": 0, "a": 1, "b": True}}
    assert is_true("kwargs['new']", "absent", "present", first, second)
    assert not is_true(source, before, after, first, second)
