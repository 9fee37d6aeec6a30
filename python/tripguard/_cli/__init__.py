"""The command line. Each module's `register(commands)` adds its commands, each with a `run` default."""

import argparse
import sys
from collections.abc import Sequence

import tripguard
from tripguard._cli import cache, demo, doctor, launch, program


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tripguard", description="A C++ guard engine for torch.compile.")
    parser.add_argument("--version", action="version", version=f"tripguard {tripguard.__version__}")
    commands = parser.add_subparsers(title="commands", dest="command", required=True, metavar="COMMAND")
    for command in (launch, cache, doctor, demo):
        command.register(commands)
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except program.UsageError as error:
        print(f"tripguard {options.command}: {error}", file=sys.stderr)
        return 2
