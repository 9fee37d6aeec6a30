"""A value that keeps changing stops being guarded, at the point where stock would give up."""

import collections
import math
import types

import pytest
import torch
from torch import nn

X = torch.linspace(-1, 1, 8).reshape(2, 4)
CALLS = 30
count = 0


class Counting(nn.Module):
    def __init__(self, body, steps=0):
        super().__init__()
        self.body, self.steps, self.other = body, steps, 3

    def forward(self, x):
        self.steps += 1
        return self.body(self, x)


def counting(body, steps=0, calls=CALLS):
    def job(compile):
        step = compile(model := Counting(body, steps))
        for _ in range(calls):
            yield step(X), model.steps

    return job


@pytest.mark.parametrize("options", [{}, {"dynamic": False}, {"fullgraph": True}])
def test_a_counter_that_no_kernel_reads_needs_no_new_graph(play, options):
    tally = play(counting(lambda _, x: x.sin()), **options)
    assert (tally.compiles, tally.entries, tally.generalised_sources, tally.eager_calls) == (1, 9, 1, 0)


@pytest.mark.parametrize("backend", ["eager", "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_counter_that_the_graph_uses(play, backend):
    tally = play(counting(lambda it, x: x * it.steps + (it.steps - 20) % 7 + 0.9**it.steps), backend)
    assert (tally.entries, tally.generalised_sources, tally.eager_calls) == (9, 1, 0)


def test_a_counter_that_decides_a_branch(play):
    tally = play(counting(lambda it, x: x + 1 if it.steps % 5 == 0 or it.steps == 22 else x.cos()))
    assert (tally.compiles, tally.eager_calls) == (2, 0) and tally.entries <= 12


def test_dynamic_false_keeps_the_kernels_fixed(play):
    tally = play(counting(lambda it, x: x * it.steps), dynamic=False)
    assert (tally.compiles, tally.generalised_sources, tally.eager_calls) == (8, 0, CALLS - 8)


def test_a_few_fixed_settings_keep_their_kernels(play):
    def job(compile):
        step = compile(model := Counting(lambda it, x: x * it.steps))
        for model.steps in [*range(8)] * 2:
            yield step(X)

    tally = play(job)
    assert (tally.compiles, tally.generalised_sources) == (8, 0)


def test_only_the_source_that_changes_is_generalised(play):
    def job(compile):
        step = compile(model := Counting(lambda it, x: x * it.steps * it.other))
        for number in range(CALLS):
            model.other = 3 + (number > 20)
            yield step(X)

    tally = play(job)
    assert (tally.compiles, tally.generalised_sources, tally.eager_calls) == (10, 1, 0)


def test_ints_that_a_kernel_could_not_hold(play):
    tally = play(counting(lambda it, x: x * (it.steps * 6364136223846793005 % 1009), steps=10))
    assert tally.generalised_sources == 0


PARTIAL = {
    "%": lambda it: 100 % it,
    "/": lambda it: 1 / it,
    "an unused result": lambda it: [1 / it, 2][1],
    "a root": lambda it: math.sqrt(it),
    "a power": lambda it: it**-1,
    "a shift": lambda it: 1 << it,
}


@pytest.mark.parametrize("operation", PARTIAL)
def test_arithmetic_still_raises(play, operation):
    compute = PARTIAL[operation]

    def body(model, x):
        try:
            return x * compute(12 - model.steps)
        except (ZeroDivisionError, ValueError):
            return x - 1

    play(counting(body, calls=14))


FOR_TENSORS = {
    "//": lambda x, it: x // it,
    "a method": lambda x, it: x.divide(it, rounding_mode="floor"),
    "an operator": lambda x, it: torch.ops.aten.remainder.Scalar(x, it),
    "a power": lambda x, it: x.pow(it),
}


@pytest.mark.parametrize("operation", FOR_TENSORS)
def test_no_kernel_is_given_an_int_on_which_eager_code_raises(tally, operation):
    compute, model = FOR_TENSORS[operation], Counting(None)
    model.body = lambda it, x: compute(x, 12 - it.steps)
    step = torch.compile(model, backend="aot_eager")
    for _ in range(11):
        step(torch.ones(2).long())
    made, model.steps = tally.entries + tally.eager_calls, 12 if operation == "a power" else 11
    assert tally.generalised_sources == 1
    with pytest.raises(RuntimeError):
        step(torch.ones(2).long())
    assert tally.entries + tally.eager_calls > made  # the general entry has not served it


def test_a_position_that_starts_again_at_zero(play):
    def body(it, x):
        position = it.steps % 4
        return x[:, position] + torch.arange(position, position + 2)

    tally = play(counting(body))
    assert not tally.eager_calls and tally.entries <= 10


def test_the_usual_schedules_stay_symbolic(play):
    def body(it, x):
        return x * min(it.steps**-0.5, it.steps / 20) * math.cos(it.steps / 9) / math.sqrt(it.steps)

    tally = play(counting(body))
    assert not tally.eager_calls and tally.entries <= 10


def test_a_computation_that_reuses_its_parts_ends(play):
    def body(it, x):
        mixed = it.steps
        for _ in range(24):
            mixed = (mixed * mixed + mixed) % 1000003
        return x.sin(), mixed

    play(counting(body, calls=10))


@pytest.mark.parametrize(("is_read", "options"), [(True, {}), (False, {}), (False, {"dynamic": False})])
def test_a_float_that_the_code_updates(play, is_read, options):
    def job(compile):
        def decay(held, x):
            held.rate *= 0.9
            return x * held.rate if is_read else x.sin()

        step, held = compile(decay), nn.Module()
        held.rate = 1.0
        for _ in range(CALLS):
            yield step(held, X), held.rate

    tally = play(job, **options)
    assert (tally.generalised_sources, tally.eager_calls) == (1, 0) and tally.entries <= 9


def test_ints_beyond_64_bits_stay_exact_outside_the_graph(play):
    assert not play(counting(lambda it, x: (x.sin(), it.steps * 3 // 2), steps=2**70)).eager_calls


@pytest.mark.parametrize("place", ["global", "closure", "object"])
@pytest.mark.parametrize("stride", [1, 0.5])
def test_other_places(play, place, stride):
    def job(compile):
        global count
        count = enclosed = 0 * stride
        held = types.SimpleNamespace(count=count)
        read = {"global": lambda: count, "closure": lambda: enclosed, "object": lambda: held.count}[place]
        step = compile(lambda x: x * read())
        for _ in range(CALLS):
            yield step(X)
            held.count = count = enclosed = count + stride

    tally = play(job)
    assert tally.compiles <= 9 and not tally.eager_calls


def test_a_source_that_specialises_is_tried_once(play, monkeypatch):
    from tripguard._dynamo.recompiles import history

    tried, back_off = [], history.Miss.back_off
    monkeypatch.setattr(history.Miss, "back_off", lambda *args: tried.append(args[1]) or back_off(*args))
    table = [X + it for it in range(20)]
    tally = play(counting(lambda it, x: x + table[it.steps], calls=15))
    assert (len(tried), tally.compiles, tally.generalised_sources, tally.eager_calls) == (1, 1, 0, 0)


@pytest.mark.parametrize("options", [{}, {"fullgraph": True}])
def test_a_trace_that_fails_with_a_symbol_backs_off(play, options):
    tally = play(counting(lambda it, x: (x.sin(), it.steps.bit_length()), calls=12), **options)
    assert (tally.compiles, tally.eager_calls) == (1, 0)


def test_a_function_with_a_graph_break(play):
    def body(model, x):
        x = x * model.steps
        torch._dynamo.graph_break()
        return x + model.steps

    assert not play(counting(body)).eager_calls


def test_parameters_of_many_shapes(play):
    def update(weight, direction):
        weight.sub_(direction / direction.norm())

    def job(compile):
        step = compile(update)
        with torch.no_grad():
            for shape in [*((it, 4) for it in range(1, 14)), (5,), (6,), (1, 4), (3, 7)]:
                step(weight := nn.Parameter(torch.randn(shape)), torch.randn(shape))
                yield weight.data

    tally = play(job, fullgraph=True)
    assert (tally.compiles, tally.generalised_sources) == (11, 1)


def test_layers_of_many_widths(play):
    def job(compile):
        step = compile(lambda layer, x: layer(x).relu().sum())
        for width in range(2, 16):
            step(layer := nn.Linear(4, width), X).backward()
            yield layer.weight.grad, layer.bias.grad

    tally = play(job)
    assert (tally.compiles, tally.eager_calls) == (9, 0)


QUESTIONS = {
    "==": lambda it: it == "health",
    "!=": lambda it: "health" != it,  # noqa: SIM300
    "in a tuple": lambda it: it in ("health", "ping"),
    "not in a set": lambda it: it not in {"health", "ping"},
    "a part": lambda it: "alt" in it,
    "startswith": lambda it: it.startswith(("he", "pi")),
    "endswith": lambda it: it.endswith("th"),
    "truth": lambda it: 1 if it else 0,
    "optional": lambda it: it is not None and it != "health",
    "not": lambda it: not it,
}


@pytest.mark.parametrize("question", QUESTIONS)
def test_a_string_that_is_only_compared(play, question):
    ask = QUESTIONS[question]

    def job(compile):
        step = compile(lambda x, request: (x * 2 if ask(request["id"]) else x + 1, request["id"]))
        for name in [*(f"r{it}" for it in range(CALLS)), "health", "", "ping", "r-1", "health"]:
            yield step(X, {"id": name})

    tally = play(job)
    assert (tally.compiles, tally.generalised_sources, tally.eager_calls) == (2, 1, 0) and tally.entries <= 10


def test_a_string_that_is_also_used(play):
    def job(compile):
        step = compile(lambda x, name: x * len(name) if name != "health" else x)
        for number in range(14):
            yield step(X, "r" * (1 + number % 2) if number > 11 else f"{number:03}")

    assert play(job).generalised_sources == 0


def test_a_guard_on_an_answer_sees_another_type_and_another_constant(play):
    def job(compile):
        step = compile(lambda x, name, wanted: x * 2 if name == wanted[0] else x + 1)
        for number in range(12):
            yield step(X, f"r{number}", ["health"])
        yield step(X, "r50", ["r50"]), step(X, 3, [3]), step(X, None, ["health"])

    play(job)


def log_to(container, key, value):
    if isinstance(container, dict):
        container[key] = value
    else:
        container.append(value)
        container.extend((value, 1))
        container += [2]


@pytest.mark.parametrize("make", [list, dict, collections.OrderedDict, lambda: collections.deque(maxlen=20)])
def test_a_container_that_is_only_written_to(play, make):
    class Logging(nn.Module):
        def forward(self, x, key):
            log_to(self.log, key, [y := x.sin()])
            log_to(self.log, "last", y.sum())
            return y

    def job(compile):
        step = compile(model := Logging())
        model.log = make()
        for number in range(CALLS):
            yield step(X + number, f"k{number}"), model.log

    tally = play(job)
    assert (tally.compiles, tally.eager_calls) == (1, 0) and tally.entries <= 9


@pytest.mark.parametrize("asks", [False, True])
def test_a_set_that_is_added_to(play, asks):
    def step(x, seen, name):
        seen.add(name)
        seen.add("any")
        return x.sin(), asks and "k11" in seen

    def job(compile):
        compiled, seen = compile(step), set()
        for number in range(14):
            yield compiled(X, seen, f"k{number}"), sorted(seen)

    tally = play(job)
    assert asks or ((tally.compiles, tally.eager_calls) == (1, 0) and tally.entries <= 9)


def test_a_dict_that_is_also_read_by_key(play):
    def score(record):
        record["score"] = record["obs"].sum() * record.get("weight", 1)
        record["twice"] = record["score"] * 2 if "skip" not in record else None

    def job(compile):
        step = compile(score)
        for size in range(CALLS):
            others = {"weight": X} if size == 20 else {"skip": 1, "score": 0} if size == 25 else {}
            step(record := dict.fromkeys(range(size)) | {"obs": X + size} | others)
            yield record

    tally = play(job)
    assert not tally.eager_calls and tally.entries <= 11


READS = {
    "len": len,
    "truth": bool,
    "an item": lambda it: it[-1],
    "a walk": sum,
    "a copy": lambda it: [*it, 0][0],
    "equality": lambda it: it == [1],
    "an alias": lambda it: len({"log": it}["log"]),
}


@pytest.mark.parametrize("read", READS)
def test_a_container_that_is_also_read(play, read):
    look = READS[read]

    def job(compile):
        step, log = compile(lambda x, log: log.append(1) or (x.sin(), look(log))), []
        for _ in range(12):
            yield step(X, log), log

    play(job)


def test_a_written_container_that_becomes_one_that_is_read(play):
    def job(compile):
        step, log = compile(lambda x, log, other: log.append(1) or x * len(other)), []
        for _ in range(12):
            yield step(X, log, [0, 0]), log
        yield step(X, short := [0, 0], short), short

    play(job)


def store_and_read(x, table, owner):
    table["gain"] = owner.steps = owner.steps + 1
    return x * owner.gain


def assign_and_look_up(x, table, owner):
    owner.gain = owner.steps = owner.steps + 1
    return x * table["gain"]


def store_and_read_a_global(x, table, owner):
    table["gain"] = owner.steps = owner.steps + 1
    return x * gain


gain = 0


@pytest.mark.parametrize("function", [store_and_read, assign_and_look_up, store_and_read_a_global])
def test_two_views_of_one_dict_run_eagerly_past_the_limit_as_on_stock(tally, function):
    step, owner = torch.compile(function, backend="aot_eager"), Counting(None)
    table = globals() if function is store_and_read_a_global else vars(owner)
    table["gain"] = 0
    results = [step(X, table, owner) for _ in range(12)]
    for number in range(8, 12):  # Dynamo gets the first eight wrong
        torch.testing.assert_close(results[number], X * (number + 1))


def test_a_dict_beside_an_object_is_no_view_of_it(play):
    def job(compile):
        step, owner, table = compile(store_and_read), Counting(None), {}
        owner.gain = 2
        for _ in range(12):
            yield step(X, table, owner), table

    assert not play(job).eager_calls


def test_an_append_across_a_graph_break(play):
    def step(x, log):
        log.append(x.sin())
        log.append(torch._dynamo.graph_break() or x.cos())

    def job(compile):
        compiled, log = compile(step), []
        for number in range(14):
            yield compiled(X + number, log), log

    play(job)
