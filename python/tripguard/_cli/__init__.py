"""The command line. Each command is a module with `register(commands)`, which sets a `run` default."""

import argparse
from collections.abc import Sequence

from tripguard._cli import demo


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="tripguard", description="A C++ guard engine for torch.compile.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for command in (demo,):
        command.register(commands)
    options = parser.parse_args(arguments)
    return int(options.run(options))
