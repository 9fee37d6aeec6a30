"""One graph, one tree that holds of it, and changes that are made once the witness is armed."""

import collections
import contextlib
import gc
import random
import types

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from tripguard import _core

from .changes import CHANGES
from .descriptions import Description, fetch
from .graphs import Graphs
from .support import SEED


class Disagreement(Exception):
    """A witness and the plain evaluator differ."""


# What a change raises when it does not apply to the object that it was given.
_INAPPLICABLE = (AttributeError, LookupError, NameError, RuntimeError, TypeError, ValueError)


class Trial:
    graphs_class, description_class, changes = Graphs, Description, CHANGES

    def __init__(self, number, tally=None):
        self.random = random.Random(number)
        self.tally = collections.Counter() if tally is None else tally
        self.graphs = self.graphs_class(self.random)
        self.scope = {}
        self.describe(new_graph=True)

    def describe(self, new_graph=False):
        if new_graph:
            self.scope["x"] = self.random.choice((self.graphs.instance, self.graphs.slotted_instance))(3)
        self.description = self.description_class(self.graphs, self.scope["x"])
        self.entry = _core.Entry(self.description.tree)
        self.compare()
        self.passing = self.compare()

    def compare(self):
        tree, scope = self.description.tree, self.scope
        outputs = self.entry.outputs(scope)
        passed = outputs is not None
        if passed == bool(tree.failures(scope, False)):
            raise Disagreement(f"the witness says {passed}, and the plain evaluator {not passed}")
        if not passed:
            # An entry tries what failed last time first. That would hide a wrong witness from now on.
            self.entry = _core.Entry(tree)
            return False
        for output, path in zip(outputs, self.description.output_paths, strict=True):
            found = fetch(scope["x"], path)
            made_afresh = type(found) in (int, str, types.MethodType)
            if output is not found and not (made_afresh and output == found):
                raise Disagreement(f"the witness gives another object for {path}")
        return True

    def any_part(self):
        paths = self.description.paths
        return fetch(self.scope["x"], self.random.choice(paths[self.random.choice(list(paths))]))

    def _target(self, kinds):
        paths = self.description.paths
        path = self.random.choice([path for kind in kinds for path in paths.get(kind, ())])
        target = fetch(self.scope["x"], path)
        if self.description.kind_of(target) not in kinds:
            raise LookupError
        return target

    def _step(self, name, make):
        """Returns what `make` does."""
        try:
            result = make()
        except _INAPPLICABLE:
            result = None
        else:
            self.tally["steps"] += 1
            self.tally["steps on a passing tree"] += self.passing
        was_passing, self.passing = self.passing, self.compare()
        self.tally[name] += was_passing and not self.passing
        return result

    def change(self, name):
        kinds, make = self.changes[name]
        if self.description.paths.keys().isdisjoint(kinds):
            return
        undo = self._step(name, lambda: make(self, self._target(kinds)))
        if undo is not None and self.random.random() < 0.9:
            self._step("undo", undo)
        del undo
        if not self.passing and self.random.random() < 0.8:
            self.describe(new_graph=self.random.random() < 0.2)


@contextlib.contextmanager
def no_surprise_collections():
    """A collection between the two evaluators could clear a weak reference. Freezing makes ours cheap."""
    gc.collect()
    gc.freeze()
    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # gc.disable() would also stop the stress mode's collections
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def run_machine(trial_class, examples):
    """Hypothesis picks the changes, and shrinks a sequence that fails."""
    numbers = st.integers(0, 2**32)

    class Machine(RuleBasedStateMachine):
        @initialize(number=numbers)
        def start(self, number):
            self.trial = trial_class(number)

        @rule(name=st.sampled_from(sorted(trial_class.changes)), number=numbers)
        def change(self, name, number):
            self.trial.random.seed(number)
            self.trial.change(name)

        @rule(new_graph=st.booleans())
        def describe(self, new_graph):
            self.trial.describe(new_graph)

    options = settings(
        max_examples=examples, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    with no_surprise_collections():
        run_state_machine_as_test(seed(SEED)(Machine), settings=options)


def run_steps(trial_class, steps, until=lambda: True):
    """The same rules without Hypothesis, whose bookkeeping costs several times as much as a step.

    It goes on for up to 50 times as many steps while `until()` is false.
    """
    tally, names = collections.Counter(), sorted(trial_class.changes)
    number = SEED << 32
    with no_surprise_collections():
        while tally["steps"] < steps * (1 if until() else 50):
            number += 1
            try:
                trial = trial_class(number, tally)
                for name in trial.random.choices(names, k=200):
                    trial.change(name)
            except Disagreement as error:
                error.add_note(f"in trial {number}")
                raise
            del trial
            gc.collect()
    return tally
