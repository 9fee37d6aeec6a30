"""The shortened function hands over the same inputs as Inductor's, and keeps the same ones alive."""

import weakref

import pytest

from tripguard._dynamo.plans.partitions import with_short_opening

SOURCE = """

class Runner:
    def call(self, args):
        passed, size, unused, both = args
        args.clear()
        s0 = size
        partition0_args = [both, s0, passed]
        del passed, size
        (buf0,) = self.partitions[0](partition0_args)
        del partition0_args
        return (buf0, both, s0, )
"""


class Input:
    def __init__(self, name):
        self.name = name


def call_of(source, partition):
    scope = {}
    exec(compile(source, "generated.py", "exec"), scope)
    runner = scope["Runner"]()
    runner.partitions = [partition]
    return runner.call


def observed(shorten):
    inputs = [Input(it) for it in ("passed", "size", "unused", "both")]
    references = list(map(weakref.ref, inputs))

    def partition(arguments):
        names = [it.name for it in arguments]
        arguments.clear()
        return [(names, len(inputs), [it().name for it in references if it()])]

    call = call_of(SOURCE, partition)
    shorter = with_short_opening(call, SOURCE) if shorten else None
    assert shorter is not call
    seen, *others = (shorter or call)(inputs)
    return seen, [it.name for it in others]


def test_it_does_what_the_original_does():
    expected = (["both", "size", "passed"], 0, ["size", "unused", "both"]), ["both", "size"]
    assert observed(shorten=True) == observed(shorten=False) == expected


def test_errors_have_the_original_line():
    shorter = with_short_opening(call_of(SOURCE, None), SOURCE)
    with pytest.raises(TypeError) as caught:
        shorter([1, 2, 3, 4])
    assert "self.partitions[0]" in SOURCE.split("\n")[caught.traceback[-1].lineno]
    with pytest.raises(ValueError, match="inputs"):
        shorter([1, 2, 3])


@pytest.mark.parametrize(
    ("old", "new"),
    [("s0 = size", "s0 = size + 1"), ("[both,", "[constant,"), ("s0 = size", "both = size"), ("del p", "#")],
)
def test_any_other_opening_stays(old, new):
    source = SOURCE.replace(old, new, 1)
    call = call_of(source, None)
    assert with_short_opening(call, source) is call


def test_the_source_of_another_function_is_not_used():
    call = call_of(SOURCE, None)
    assert with_short_opening(call, SOURCE.replace("unused", "other")) is call
