"""enable(), disable() and stats()."""

import concurrent.futures
import gc
import logging
import re
import warnings

import pytest
import torch
from dynamo_helpers import Net, Since, sample, warm
from torch._dynamo import config, convert_frame, eval_frame, guards

import tripguard

SHORTCUTS = (
    "skip_nnmodule_hook_guards",
    "skip_tensor_guards_with_matching_dict_tags",
    "assume_dunder_attributes_remain_unchanged",
)


def double(_module, _inputs, output):
    return output * 2


def in_thread(function):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def shortcuts():
    return [getattr(config, name) for name in SHORTCUTS]


def test_disable_puts_everything_back(stock):
    owners = (
        *(torch._dynamo, eval_frame, convert_frame, guards, torch._C._dynamo.eval_frame),
        *(guards.GuardManager, guards.DictGuardManager, guards.GuardBuilder, guards.CheckFunctionManager),
        *(eval_frame.OptimizedModule, eval_frame._TorchDynamoContext, convert_frame.CatchErrorsWrapper),
    )

    def functions():
        return [{name: it for name, it in vars(owner).items() if callable(it)} for owner in owners]

    tripguard.enable()  # pays for the imports
    tripguard.disable()
    before = functions()
    tripguard.disable()
    tripguard.enable()
    tripguard.enable()
    tripguard.enable(strict=False)
    assert functions() != before
    tripguard.disable()
    tripguard.disable()
    assert functions() == before


def test_shortcuts_are_off_in_every_thread(stock):
    tripguard.enable()
    assert shortcuts() == in_thread(shortcuts) == [False] * len(SHORTCUTS)
    tripguard.enable(strict=False)
    assert shortcuts() == in_thread(shortcuts) == [True] * len(SHORTCUTS)
    tripguard.enable()
    tripguard.disable()
    assert shortcuts() == in_thread(shortcuts) == [True] * len(SHORTCUTS)


def test_code_compiled_in_another_thread_sees_a_first_hook(enabled):
    model = Net()
    compiled = torch.compile(model, backend="eager")
    in_thread(lambda: warm(compiled, sample()))
    model.first.register_forward_hook(double)
    torch.testing.assert_close(compiled(sample()), model(sample()))


def test_freezing_and_unfreezing_recompiles(enabled, backend):
    model = Net()
    compiled = torch.compile(model, backend=backend)
    warm(compiled, sample())
    model.first.requires_grad_(False)
    warm(compiled, sample())
    model.first.requires_grad_(True)
    warm(compiled, sample())
    assert backend.ran == [0] * 6 + [1] * 6 + [0] * 6


def test_without_strictness_a_first_hook_is_missed_as_on_stock(stock, backend):
    tripguard.enable(strict=False, verify=True)
    model = Net()
    compiled = torch.compile(model, backend=backend)
    before = warm(compiled, sample())
    model.first.register_forward_hook(double)
    torch.testing.assert_close(compiled(sample()), before)


def test_warns_once_of_code_compiled_earlier(stock):
    compiled = torch.compile(lambda x: x + 1, backend="eager")
    compiled(sample())
    with pytest.warns(tripguard.TripguardWarning, match="compiled before") as caught:
        tripguard.enable()
        tripguard.disable()
        tripguard.enable()
    assert [it.filename for it in caught] == [__file__]


def test_no_warning_for_its_own_entries_or_after_a_reset(stock):
    torch.compile(lambda x: x + 1, backend="eager")(sample())
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x + 2, backend="eager")
    with warnings.catch_warnings():
        warnings.simplefilter("error", tripguard.TripguardWarning)
        tripguard.enable()
        since = Since()
        warm(compiled, sample())  # a wrapper from before still gets the engine's guards
        assert since.checks == 5
        tripguard.disable()
        tripguard.enable()


@pytest.mark.parametrize("keywords", [{"strict": "no"}, {"verify": 1}])
def test_settings_must_be_bools(keywords):
    with pytest.raises(TypeError, match="must be True or False"):
        tripguard.enable(**keywords)


def test_live_entries_survive_disable_and_enable(enabled, backend):
    model = Net()
    compiled = torch.compile(model, backend=backend)
    warm(compiled, sample())
    tripguard.disable()
    since = Since()
    warm(compiled, sample())
    assert (backend.graphs, since.checks) == (1, 0)
    model.gain = 3
    torch.testing.assert_close(compiled(sample()), model(sample()))
    model.gain = 2
    with warnings.catch_warnings(action="ignore"):
        tripguard.enable(verify=True)
    torch.testing.assert_close(warm(compiled, sample()), model(sample()))
    assert (backend.graphs, since.checks) == (2, 6)


def test_stats_count_checks_and_invalidations(enabled):
    model, since = Net(), Since()
    compiled = torch.compile(model, backend="eager")
    warm(compiled, sample())
    assert (since.entries, since.fallback_entries, since.checks) == (1, 0, 5)

    since = Since()
    warm(compiled, sample())
    assert (since.checks, since.fast_checks, since.direct_calls, since.invalidations) == (6, 6, 6, {})
    model.first.weight = torch.nn.Parameter(torch.ones(4, 4))
    warm(compiled, sample())
    assert (since.entries, since.invalidations) == (0, {"dict": 1})
    model.first.weight.requires_grad_(False)
    compiled(sample())
    assert (since.entries, since.invalidations) == (1, {"dict": 1, "tensor": 1})


def logged_guards_and_recompiles():
    records = []
    handler = logging.Handler()
    handler.emit = lambda record: records.append(record.getMessage())
    torch._dynamo.reset()
    torch._logging.set_logs(guards=True, recompiles=True)
    logger = logging.getLogger("torch._dynamo")
    logger.addHandler(handler)
    try:
        compiled = torch.compile(Net(), backend="eager")
        for rows in (2, 2, 2, 2, 3):
            compiled(sample(rows))
    finally:
        logger.removeHandler(handler)
        torch._logging.set_logs()
    # Addresses, the numbers in generated names, timings and the order of siblings vary from run to run.
    text = re.sub(r"\d{6,}|___\d+|latency = \S+", "", "\n".join(records))
    return sorted(line.rstrip() for line in re.sub(" +", " ", text).splitlines())


def test_logs_are_those_of_stock(stock):
    expected = logged_guards_and_recompiles()
    tripguard.enable(strict=False)
    assert logged_guards_and_recompiles() == expected
    assert any("size mismatch at index 0" in line for line in expected)
    assert any("TENSOR_MATCH" in line for line in expected)


@pytest.mark.parametrize("collecting", [True, False])
def test_compiling_leaves_the_collector_as_it_was(enabled, collecting):
    (gc.enable if collecting else gc.disable)()
    try:
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
        assert gc.isenabled() is collecting
    finally:
        gc.enable()
