"""Whatever watches one of PyTorch's functions takes each call that the function takes from PyTorch."""

import ast
import collections
import inspect
from pathlib import Path

import torch

import tripguard
from tripguard._dynamo.hooks import survey
from tripguard._dynamo.hooks.patches import Patches, name_of, target_of
from tripguard._dynamo.hooks.rows import Hook

# How many arguments of its own each method gives an observer, ahead of the call's.
EXTRA = {"before": 0, "after": 1, "around": 1, "instead": 1}


def calls_in(files):
    """By the name that is called: the count of positional arguments, and the keywords, of each call."""
    found = collections.defaultdict(set)
    for file in files:
        for node in ast.walk(ast.parse(Path(file).read_text())):
            if type(node) is ast.Call and not any(type(it) is ast.Starred for it in node.args):
                name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
                found[name].add((len(node.args), tuple(it.arg for it in node.keywords if it.arg)))
    return found


def takes(function, count, keywords):
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def refused(observer, extra, function, calls):
    """Besides these calls, it is tried with all that has no default, and with each option by its name."""
    listed = inspect.signature(function).parameters.values()
    named = [it for it in listed if it.kind not in (it.VAR_POSITIONAL, it.VAR_KEYWORD)]
    count = sum(it.default is it.empty and it.kind is not it.KEYWORD_ONLY for it in named)
    calls = {*calls, (count, tuple(it.name for it in named[count:]))} if len(named) == len(listed) else calls
    return [it for it in calls if takes(function, *it) and not takes(observer, it[0] + extra, it[1])]


def test_a_renamed_parameter_is_found():
    def observed(tx, name, strict=False): ...

    calls = {(1, ("name",))}
    assert refused(lambda _tx, name, strict=False: None, 0, observed, calls) == []
    assert refused(lambda _tx, _name, strict=False: None, 0, observed, calls) == [(1, ("name",))]
    assert refused(lambda _tx, name, _strict=False: None, 0, observed, calls) == [(2, ("strict",))]


def test_each_observer_takes_the_calls_that_pytorch_makes(stock, monkeypatch, tmp_path):
    observers = []

    def noting(method, extra):
        def noted(patches, hooks, observer):
            hooks = [hooks] if isinstance(hooks, Hook) else list(hooks)
            observers.extend((it, inspect.unwrap(target_of(it)), observer, extra) for it in hooks)
            return method(patches, hooks if method.__name__ == "before" else hooks[0], observer)

        return noted

    for name, extra in EXTRA.items():
        monkeypatch.setattr(Patches, name, noting(getattr(Patches, name), extra))
    tripguard.enable(**{"cache": tmp_path} if survey.release() >= 14 else {})
    observers = [it for it in observers if inspect.isfunction(it[1])]
    assert len(observers) > 100

    homes = {Path(it[1].__code__.co_filename) for it in observers}
    calls = calls_in(it for it in {*homes, *Path(torch._dynamo.__path__[0]).rglob("*.py")} if it.exists())
    problems = []
    for hook, function, observer, extra in observers:
        owner, name = hook.owner(), name_of(hook)
        has_self = isinstance(owner, type) and type(vars(owner).get(name)) is not staticmethod
        made = calls[owner.__name__ if name == "__init__" else name]
        if found := refused(observer, extra, function, {(it + has_self, words) for it, words in made}):
            problems.append(f"{hook.title(survey.release())}: {observer} refuses {found}")
    assert problems == []
