"""Untraced code depends on what it has really read: no more, and no less."""

import abc
import array
import functools
import importlib
import io
import itertools
import logging
import operator
import os
import pathlib
import sys
import tempfile
import types
import typing
import weakref

import numpy
import torch
from torch import nn

from ..models import call, item_setter, sample, setter
from ..registry import case, harmless
from .reach import Options, scaled_by, used_eagerly
from .untraced import gradient, opaque


def both_ways(build):
    """`build` gives the function, a change that it must see, and one that it must not."""

    def seen():
        function, change, _ = build()
        return function, call, change

    def unseen():
        function, _, change = build()
        return function, call, change

    seen.__name__, unseen.__name__ = f"untraced_{build.__name__}", f"untraced_beside_{build.__name__}"
    case(seen), harmless(unseen)


@both_ways
def item_of_a_large_dict():
    table = {it: Options() for it in range(1000)}
    return scaled_by(lambda: table[700].gain), setter(table[700], "gain", 3), setter(table[1], "gain", 3)


@both_ways
def item_of_a_long_list():
    gains = [2.0] * 100_000
    return scaled_by(lambda: gains[5]), item_setter(gains, 5, 3.0), lambda: gains.append(4.0)


@both_ways
def element_of_an_array():
    gains = numpy.ones((50, 2))
    return scaled_by(lambda: float(gains[7, 1])), item_setter(gains, 7, 3), item_setter(gains, 8, 3)


@both_ways
def member_of_a_large_set():
    names = {str(it) for it in range(100_000)}
    return scaled_by(lambda: 2 + ("on" in names)), lambda: names.add("on"), lambda: names.remove("5")


@both_ways
def object_behind_lru_cache():
    settings = functools.cache(lambda name: Options())
    change = setter(settings("used"), "gain", 3)
    return scaled_by(lambda: settings("used").gain), change, setter(settings("spare"), "gain", 3)


@both_ways
def argument_of_a_method_called_error():
    class Noise:
        def error(self, y, gain):
            y.mul_(gain)

    def noisy(x):
        Noise().error(y := x.clone(), options.gain)
        return y

    options = Options()
    return opaque(noisy), setter(options, "gain", 3), setter(options, "other", 3)


@both_ways
def item_beside_an_update():
    def scaled(x):
        table.update(last=x.ndim)
        return x * table["gain"]

    table = {"gain": 2}
    return opaque(scaled), item_setter(table, "gain", 3), item_setter(table, "last", 9)


@both_ways
def branch_that_is_taken():
    flags = types.SimpleNamespace(is_on=True, on=2, off=3)
    read = lambda: flags.on if flags.is_on else flags.off  # noqa: E731
    return scaled_by(read), setter(flags, "on", 5), setter(flags, "off", 5)


@both_ways
def file_that_is_read():
    folder = tempfile.TemporaryDirectory()
    (path := pathlib.Path(folder.name, "gain")).write_text("2")
    function = scaled_by(lambda: folder and int(path.read_text()))
    return function, lambda: path.write_text("3"), lambda: path.write_text("2")


@both_ways
def file_that_is_looked_for():
    folder = tempfile.TemporaryDirectory()
    function = scaled_by(lambda: 2 + os.path.exists(os.path.join(folder.name, "flag")))
    return function, pathlib.Path(folder.name, "flag").touch, pathlib.Path(folder.name, "other").touch


@both_ways
def shape_of_a_weight():
    layer = nn.Linear(2, 3)
    wider, reloaded = (nn.Parameter(torch.ones(it, 2)) for it in (4, 3))
    function = scaled_by(lambda: layer.weight.shape[0])
    return function, setter(layer, "weight", wider), setter(layer, "weight", reloaded)


@both_ways
def value_of_a_tensor():
    def gain():
        with torch.utils._python_dispatch._disable_current_modes():
            return float(weights["used"])

    weights = {"used": torch.tensor(2.0), "spare": torch.tensor(2.0)}
    return scaled_by(gain), lambda: weights["used"].add_(1), lambda: weights["spare"].add_(1)


@both_ways
def method_in_c_past_one_in_python():
    class Defaults(dict):
        def get(self, key):
            return super().get(key, 1)

    table = Defaults(gain=2)
    return scaled_by(lambda: table.get("gain")), item_setter(table, "gain", 3), item_setter(table, "b", 3)


class Slotted:
    __slots__ = ("gain", "other")


@both_ways
def attribute_that_c_gets_by_name():
    model, gain_of = nn.Sequential(nn.LayerNorm(2, eps=2)), operator.attrgetter("0.eps")
    return scaled_by(lambda: gain_of(model)), setter(model[0], "eps", 3), model.eval


@both_ways
def attribute_that_a_key_in_c_gets():
    options = Options()
    function = scaled_by(lambda: sum(map(operator.attrgetter("gain"), [options])))
    return function, setter(options, "gain", 3), setter(options, "other", 3)


@both_ways
def slot_that_c_formats():
    options, spare = Slotted(), Slotted()
    options.gain = 2
    function = scaled_by(lambda: int("{it.gain}".format(it=options)))  # noqa: UP032
    return function, setter(options, "gain", 3), setter(spare, "gain", 3)


@both_ways
def method_in_c_that_c_calls():
    table = {"gain": 2}
    function = scaled_by(lambda: sum(map(table.get, ["gain"])))
    return function, item_setter(table, "gain", 3), item_setter(table, "gain", 2)


@both_ways
def method_in_c_that_is_replaced():
    holder = types.SimpleNamespace(change="a".upper)
    function = scaled_by(lambda: 2 + holder.change().isupper())
    return function, setter(holder, "change", "a".lower), setter(holder, "change", "a".upper)


@both_ways
def getattr_that_is_a_method_in_c():
    class Config(dict):
        __getattr__ = dict.get

    config = Config(gain=2)
    return scaled_by(lambda: config.gain), item_setter(config, "gain", 3), item_setter(config, "other", 3)


@both_ways
def dict_that_is_its_own_attributes():
    class Config(dict):
        pass

    config = Config(gain=2)
    config.__dict__ = config
    return scaled_by(lambda: config.gain), item_setter(config, "gain", 3), item_setter(config, "other", 3)


@both_ways
def tuple_as_a_key():
    holder, table = types.SimpleNamespace(size=(1, 2)), {(1, 2): 2, (1, 3): 3}
    function = scaled_by(lambda: table[holder.size])
    return function, setter(holder, "size", (1, 3)), setter(holder, "size", (1, *[2]))


@both_ways
def tensor_as_a_key():
    weight = torch.ones(2)
    state = {weight: {"gain": 2}}
    return scaled_by(lambda: state[weight]["gain"]), item_setter(state[weight], "gain", 3), weight.zero_


@both_ways
def objects_as_keys():
    table = {(options := Slotted()): None}
    options.gain = 2
    function = scaled_by(lambda: sum(it.gain for it in table))
    return function, setter(options, "gain", 3), setter(options, "other", 3)


@both_ways
def object_that_c_compares():
    layers = [Slotted(), last := Slotted()]
    return scaled_by(lambda: 2 + layers.index(last)), layers.reverse, setter(last, "gain", 3)


@both_ways
def list_that_a_generator_gives_to_c():
    options = types.SimpleNamespace(gains=[2], other=[2])
    function = scaled_by(lambda: sum(itertools.chain.from_iterable(it.gains for it in [options])))
    return function, options.gains.clear, options.other.clear


@both_ways
def list_that_an_iterator_gives_to_c():
    rows = [[2], [1]]
    function = scaled_by(lambda: 2 + max(enumerate(rows), key=operator.itemgetter(1))[0])
    return function, item_setter(rows[1], 0, 3), item_setter(rows, 0, [2])


@both_ways
def weights_that_c_only_passes_on():
    model = nn.Sequential(nn.Linear(2, 2))
    function = scaled_by(
        lambda: sum(it.numel() for it in itertools.chain(model.parameters(), model.buffers()))
    )
    return function, lambda: model.append(nn.Linear(2, 2)), model[0].reset_parameters


@both_ways
def view_that_is_kept():
    gains = (table := {"gain": 2}).values()
    return scaled_by(lambda: sum(gains)), item_setter(table, "gain", 3), item_setter(table, "gain", 2)


@both_ways
def dict_of_a_class():
    class Defaults:
        gain = 2

    function = scaled_by(lambda: vars(Defaults)["gain"])
    return function, setter(Defaults, "gain", 3), setter(Defaults, "other", 3)


@both_ways
def shape_of_an_array():
    holder = types.SimpleNamespace(rows=numpy.ones(2))
    function = scaled_by(lambda: holder.rows.shape[0])
    return function, setter(holder, "rows", numpy.ones(3)), setter(holder, "rows", numpy.zeros(2))


@both_ways
def row_of_an_array():
    gains = numpy.ones((50, 2))
    function = scaled_by(lambda: float(gains[7][1]) * len(gains))
    return function, item_setter(gains, 7, 3), item_setter(gains, 8, 3)


@both_ways
def array_of_the_standard_library():
    gains = array.array("i", [2])
    return scaled_by(lambda: gains[0]), item_setter(gains, 0, 3), item_setter(gains, 0, 2)


@both_ways
def module_that_is_imported_by_name():
    sys.modules["settings_of_a_case"] = module = types.ModuleType("settings_of_a_case")
    module.gain = 2
    function = scaled_by(lambda: importlib.import_module("settings_of_a_case").gain)
    return function, setter(module, "gain", 3), setter(module, "other", 3)


@both_ways
def setting_of_a_scaler():
    scaler = torch.amp.GradScaler("cpu")
    function = scaled_by(lambda: scaler.get_growth_factor())
    return function, lambda: scaler.set_growth_factor(3.0), lambda: scaler.set_backoff_factor(0.1)


@both_ways
def gradient_that_is_looked_for():
    weight = torch.ones(2, requires_grad=True)
    function = scaled_by(lambda: 2 + (weight.grad is None))
    return function, setter(weight, "grad", torch.ones(2)), weight.detach().zero_


@both_ways
def hook_of_a_module():
    layer = nn.ReLU()
    hook = layer.register_forward_hook(lambda _layer, _inputs, y: y * 2)
    return opaque(lambda x: layer(x)), hook.remove, layer.eval


@both_ways
def name_that_eval_reads():
    names = {"gain": 2}
    function = scaled_by(lambda: eval("gain * 2", names))
    return function, item_setter(names, "gain", 3), item_setter(names, "other", 2)


@both_ways
def equal_code_in_two_modules():
    first, second = modules = [types.ModuleType(it) for it in ("first", "second")]
    for it in modules:
        exec("gain = 2\ndef read(): return gain", vars(it))
    function = scaled_by(lambda: first.read() * second.read())
    return function, setter(second, "gain", 3), setter(second, "other", 3)


@both_ways
def branch_of_a_cond():
    options = Options()
    scaled = torch.compiler.allow_in_graph(lambda x: x * options.gain)

    def function(x):
        return torch.cond(x.abs().sum() > 0, lambda x: scaled(x), lambda x: x + 1, (x,))

    return function, setter(options, "gain", 3), setter(options, "other", 3)


def backward_rule_reading(read):
    @torch.library.custom_op("tripguard_cases::inner", mutates_args=())
    def inner(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    @torch.library.custom_op("tripguard_cases::outer", mutates_args=())
    def outer(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    inner.register_fake(torch.empty_like)
    outer.register_fake(torch.empty_like)
    outer.register_autograd(lambda _, grad: inner(grad) * read())
    return lambda x: outer(x)


@case
def untraced_backward_rule_calls_a_custom_operator():
    options = Options()
    return backward_rule_reading(lambda: options.gain), gradient, setter(options, "gain", 3)


@case
def untraced_backward_rule_reads_a_submodule():
    model = nn.ModuleDict({"norm": nn.LayerNorm(2, eps=2)})
    function = backward_rule_reading(lambda: model.norm.eps)
    return function, gradient, item_setter(model, "norm", nn.LayerNorm(2, eps=3))


@harmless
def untraced_lazy_object_on_a_dead_branch():
    class Lazy:
        def __getattribute__(self, name):
            raise SystemExit("a lazy object has been loaded")

    holder = types.SimpleNamespace(lazy=Lazy())
    return opaque(lambda x: x * (holder.lazy.gain if x.ndim > 9 else 2)), call, setter(holder, "lazy", None)


def constant_result():
    class Model(nn.Module):
        @torch.compiler.assume_constant_result
        def gain(self):
            return self.options.gain

        def forward(self, x):
            return x * self.gain()

    model = Model()
    model.options = Options()
    return model


@case
def untraced_constant_result_of_a_method():
    model = constant_result()
    return model, call, setter(model.options, "gain", 3)


@harmless
def untraced_constant_result_of_an_equal_model():
    models = [constant_result()]
    models.append(type(models[0])())
    models[1].options = Options()
    return lambda model, x: model(x), lambda f: f(models[0], sample()), models.reverse


def layers_with_closures():
    class Layer(nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.scaled = torch.compiler.allow_in_graph(lambda x: x * gain)

    return [Layer(2), Layer(2), Layer(3)]


@case
def untraced_closure_of_another_layer():
    layers = layers_with_closures()
    return lambda layer, x: layer.scaled(x), lambda f: f(layers[0], sample()), layers.reverse


@both_ways
def check_against_an_abstract_class():
    abstract, other, options = abc.ABCMeta("Abstract", (), {}), type("Other", (), {}), Options()
    function = scaled_by(lambda: 2 + isinstance(options, (int, abstract)))
    return function, lambda: abstract.register(Options), lambda: abstract.register(other)


@both_ways
def list_of_subclasses():
    base, other, kept = type("Base", (), {}), type("Other", (), {}), []
    function = scaled_by(lambda: 2 + len(base.__subclasses__()))
    return function, lambda: kept.append(type("A", (base,), {})), lambda: kept.append(type("A", (other,), {}))


@both_ways
def text_in_memory():
    text = io.StringIO("2")
    return scaled_by(lambda: int(text.getvalue())), lambda: text.write("3"), lambda: text.write("2")


@both_ways
def level_of_a_logger():
    logger = logging.Logger("levelled", 10)
    function = scaled_by(logger.getEffectiveLevel)
    return function, lambda: logger.setLevel(20), lambda: logger.addHandler(logging.NullHandler())


@both_ways
def list_passed_by_keyword():
    gains, spare = [1], []
    function = scaled_by(lambda: sum(it for _, it in enumerate(iterable=gains)))
    return function, lambda: gains.append(1), lambda: spare.append(1)


def made_by(statement, start):
    """`statement` gives the setting `o.k` a value, and then leaves it alone. `o.calls` is a counter."""
    namespace = {"o": types.SimpleNamespace(k=start, calls=0, gain=1)}
    source = f"def read():\n if not o.calls: pass\n o.calls += 1\n {statement}\n return o.k * o.gain"
    exec(source, namespace)
    return namespace["read"], setter(namespace["o"], "k", 3), setter(namespace["o"], "calls", 50)


def scaled_by_setting(statement, start):
    read, *changes = made_by(statement, start)
    return scaled_by(read), *changes


@both_ways
def setting_that_was_zero():
    return scaled_by_setting("if not o.k: o.k = 2", 0)


@both_ways
def setting_that_is_stored_again():
    return scaled_by_setting("o.k = o.k or 2", 0)


@both_ways
def setting_that_was_a_marker():
    return scaled_by_setting("if o.k == -1: o.k = 2", -1)


@both_ways
def setting_that_was_too_small():
    return scaled_by_setting("o.k = max(o.k, 2)", 1)


@both_ways
def setting_that_was_not_allowed():
    return scaled_by_setting("if o.k not in (2, 3): o.k = 2", 7)


@both_ways
def setting_of_code_that_runs_once():
    read, *changes = made_by("if not o.k: o.k = 2", 0)
    read = torch.compiler.assume_constant_result(read)
    return lambda x: x * read(), *changes


@harmless
def untraced_memo_of_several_fields():
    def scaled(x):
        rank = cache.rank
        if rank != x.ndim:
            cache.rank = x.ndim
        if (cache.size, cache.kind) != (x.numel(), 1):
            cache.size, cache.kind = x.numel(), 1
        return x * cache.kind

    cache = types.SimpleNamespace(rank=9, size=9, kind=1)
    return used_eagerly(scaled)


def namespace_with(source):
    module = sys.modules["hinted"] = types.ModuleType("hinted")
    exec(f"Kind, step = int, 0\n{source}", vars(module))
    return module


def scaled_by_hint(source):
    module = namespace_with(source)
    function = scaled_by(lambda: 2 + (typing.get_type_hints(module.hinted)["a"] == list[int]))
    return function, setter(module, "Kind", str), setter(module, "step", 1)


@both_ways
def hint_of_a_function():
    return scaled_by_hint("def hinted(a: 'list[Kind]'): pass")


@both_ways
def hint_of_a_class():
    return scaled_by_hint("class hinted: a: 'list[Kind]'")


@both_ways
def names_of_the_compiled_module():
    """Each compile adds globals to it."""
    module = namespace_with("def function(x): return scaled(x)")
    module.scaled = torch.compiler.allow_in_graph(lambda x: x * sum(it[0] == "g" for it in vars(module)))
    exec("def other(x): return abs(x.sin())", vars(module))
    other = torch.compile(module.other, backend="eager")
    return module.function, setter(module, "gain", 1), lambda: other(torch.ones(1))


@case
def new_global_with_a_name_like_dynamos():
    module = namespace_with("def function(x): return scaled(x)")
    module.scaled = torch.compiler.allow_in_graph(lambda x: x * sum("gain" in it for it in vars(module)))
    return module.function, call, setter(module, "__gain_1_c0", 1)


@both_ways
def function_that_looks_like_a_callback():
    def gain():
        return (lambda _: options.gain)(weakref.ref(set())) + (lambda *_: 1)(2, sys._getframe())

    options = Options()
    return scaled_by(gain), setter(options, "gain", 3), setter(options, "other", 3)


def backward_with_nameless_globals(name):
    namespace = {"gain": 2}
    exec("def backward(ctx, grad): return grad * gain", namespace)
    methods = {"forward": lambda ctx, x: x.clone(), "backward": namespace["backward"]}
    kind = type("Scaled", (torch.autograd.Function,), {it: staticmethod(methods[it]) for it in methods})
    return opaque(lambda x: kind.apply(x)), gradient, item_setter(namespace, name, 3)


@case
def untraced_nameless_globals():
    return backward_with_nameless_globals("gain")


@harmless
def untraced_beside_nameless_globals():
    return backward_with_nameless_globals("other")


@both_ways
def function_under_a_utility_of_pytorchs():
    from torch.utils import _foreach_utils as utility

    function = scaled_by(lambda: len(utility._get_foreach_kernels_supported_devices()[-1]))
    other = setter(utility, "_get_fused_kernels_supported_devices", list)
    return function, setter(torch._C, "_get_privateuse1_backend_name", lambda: "x"), other


@both_ways
def branch_that_only_a_later_layer_takes():
    """Calls to PyTorch that repeat are watched once, but these differ."""
    functional = torch.nn.functional

    def function(x):
        return functional.relu(functional.relu(functional.relu(x) - 1) - 1, inplace=True)

    return function, setter(torch, "relu_", torch.sin), setter(torch, "selu_", torch.sin)
