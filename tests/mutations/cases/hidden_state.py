"""Untraced code that tidies its own settings, or reads state which is no plain attribute or item."""

import ctypes
import dataclasses
import functools
import importlib.util
import io
import os
import pathlib
import queue
import sys
import tempfile
import types
import weakref

import sympy
import torch
from torch.utils import _pytree as pytree

from ..models import item_setter, setter
from .exact_reads import both_ways
from .reach import scaled_by


def normalised(convert, first, second):
    def read():
        options.gain = convert(options.gain)
        return len(str(options.gain))

    options = types.SimpleNamespace(gain=first, other=0)
    return scaled_by(read), setter(options, "gain", second), setter(options, "other", second)


@both_ways
def setting_that_is_made_a_float():
    return normalised(float, 2, 30.0)


@both_ways
def setting_that_is_put_in_lower_case():
    return normalised(str.lower, "GELU", "sigmoid")


def new_file():
    folder = tempfile.TemporaryDirectory()
    (path := pathlib.Path(folder.name, "gain")).write_text("2")
    return folder, path


@both_ways
def file_that_is_opened_by_keyword():
    def read():
        with open(encoding="ascii", file=path) as file:
            return folder and int(file.read())

    folder, path = new_file()
    return scaled_by(read), lambda: path.write_text("3"), lambda: path.write_text("2")


@both_ways
def file_that_is_read_again_when_its_time_changes():
    folder, path = new_file()
    load = functools.cache(lambda _time: folder and int(path.read_text()))
    load(os.path.getmtime(path))

    def change():
        path.write_text("3")
        os.utime(path, (0, 0))

    return scaled_by(lambda: load(os.path.getmtime(path))), change, lambda: path.chmod(0o400)


@both_ways
def file_that_grows():
    folder, path = new_file()
    return scaled_by(lambda: folder and 2 + os.path.exists(path)), path.unlink, lambda: path.write_text("22")


@both_ways
def file_behind_a_link():
    def change():
        link.unlink()
        link.symlink_to("other")

    folder, path = new_file()
    (link := path.with_name("latest")).symlink_to("gain")
    return scaled_by(lambda: folder and len(os.readlink(link))), change, lambda: path.write_text("3")


@both_ways
def state_of_the_importer():
    def change():
        sys.modules[name] = module = types.ModuleType(name)
        module.__spec__ = importlib.util.spec_from_loader(name, None)

    name = f"optional_{len(sys.modules)}"
    return scaled_by(lambda: 2 + bool(importlib.util.find_spec(name))), change, importlib.invalidate_caches


@both_ways
def state_of_a_generator():
    generator = torch.Generator().manual_seed(2)
    function = scaled_by(generator.initial_seed)
    return function, lambda: generator.manual_seed(3), lambda: torch.rand(1, generator=generator)


@both_ways
def state_of_a_queue():
    waiting = queue.SimpleQueue()
    return (
        scaled_by(lambda: 2 + waiting.qsize()),
        lambda: waiting.put(1),
        lambda: waiting.get(waiting.put(1) or True),
    )


@both_ways
def state_of_an_array_in_c():
    gains = (ctypes.c_double * 1)(2)
    return scaled_by(lambda: gains[0]), item_setter(gains, 0, 3), item_setter(gains, 0, 2)


@both_ways
def state_of_an_exception():
    error = ValueError(2)
    return scaled_by(lambda: int(str(error))), setter(error, "args", (3,)), setter(error, "args", (2,))


@both_ways
def state_behind_a_weak_proxy():
    proxy = weakref.proxy(table := type("Table", (dict,), {})(gain=2))
    return scaled_by(lambda: proxy["gain"]), item_setter(table, "gain", 3), item_setter(table, "other", 3)


@both_ways
def state_of_a_matrix_of_sympys():
    matrix = sympy.Matrix([2])
    return scaled_by(lambda: float(matrix[0])), item_setter(matrix, 0, 3), item_setter(matrix, 0, 2)


@both_ways
def setting_that_is_printed_to_a_buffer():
    def read():
        print(options.gain, file=(buffer := io.StringIO()))
        print(sep=options.other, end="")
        return int(buffer.getvalue())

    options = types.SimpleNamespace(gain=2, other="")
    return scaled_by(read), setter(options, "gain", 3), setter(options, "other", None)


@dataclasses.dataclass
class Record:
    gain: int


pytree.register_dataclass(Record)


@both_ways
def record_deep_in_a_tree():
    tree = {"layers": [record := Record(2)]}
    function = scaled_by(lambda: pytree.tree_leaves(tree)[0])
    return function, setter(record, "gain", 3), setter(record, "gain", 2)


@both_ways
def log_that_is_tested_for_truth():
    log = [1]
    return scaled_by(lambda: 2 if log else 3), log.clear, lambda: log.append(1)


@both_ways
def last_item_of_a_log():
    log = [2]
    return scaled_by(lambda: log[-1]), lambda: log.append(3), lambda: log.append(2)


@both_ways
def last_item_after_a_push_and_a_pop():
    def read():
        stack.append(9)
        del stack[-1]
        return stack[-1]

    stack = [1, 2]
    return scaled_by(read), item_setter(stack, 1, 3), item_setter(stack, 0, 3)
