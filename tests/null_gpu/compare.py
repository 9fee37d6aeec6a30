"""Checks that each steady step asks of the GPU what it does on stock: launches, streams, pointers and memory.

    cd tests
    python -m null_gpu.compare                              every scene, under a plain enable()
    python -m null_gpu.compare --engines cold,warm adamw    one scene, with the cache on disk

Each engine plays the scenes in a process of its own. `cold` and `warm` are the first and second start with
one cache folder, and `warm` must trace nothing.
"""

import argparse
import difflib
import json
import re
import sys
import tempfile

from .scenes import SCENES
from .stand_in import NullGpu, obstacle

ENGINES = ("tripguard", "cold", "warm")


def play(gpu, engine, names):
    """The record of each scene, by name."""
    output = gpu.folder / f"{engine}.json"
    gpu.python("-m", "null_gpu.player", engine, gpu.folder / "cache", output, *names).check_returncode()
    return json.loads(output.read_text())


def _lines(record):
    """Without the digests of machine code, which vary with the name of a kernel's source file."""
    lines = []
    for number, step in enumerate(record["steps"]):
        lines += [f"step {number}: {step['summary']}", *(re.sub(r" code=\w+", "", it) for it in step["log"])]
    return lines


def problem(name, engine, record, stock):
    """What is wrong with one engine's record of a scene, or None."""
    if error := stock.get("error") or record.get("error"):
        return f"{'stock' if 'error' in stock else engine} raised:\n{error}"
    if not all(it["log"] for it in stock["steps"]):
        return "a step asked nothing of the GPU"
    if name == "current_device" and engine == "cold":  # it played on another device, on purpose
        return None
    differences = list(difflib.unified_diff(_lines(stock), _lines(record), "stock", engine, n=0, lineterm=""))
    if differences:
        return "\n".join(it[:200] for it in differences[:12])
    if engine == "warm" and record["graphs"] and name != "current_device":
        return "it traced again"
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(SCENES), metavar="SCENE")
    parser.add_argument("--engines", default="tripguard", help=f"any of {','.join(ENGINES)}, in that order")
    options = parser.parse_args()
    names, engines = options.names, options.engines.split(",")
    if unknown := (set(names) - set(SCENES)) | (set(engines) - set(ENGINES)):
        parser.error(f"no such scene or engine: {', '.join(sorted(unknown))}")
    if reason := obstacle():
        parser.error(f"the null GPU {reason}")

    failed = set()
    with tempfile.TemporaryDirectory() as folder:
        gpu = NullGpu(folder)
        stock = play(gpu, "stock", names)
        for engine in engines:
            for name, record in play(gpu, engine, names).items():
                if found := problem(name, engine, record, stock[name]):
                    print(f"{name}, {engine}: {found}\n", flush=True)
                    failed.add(name)
    print(f"{len(names) - len(failed)} passed, {len(failed)} failed")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
