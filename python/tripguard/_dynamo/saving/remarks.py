"""What is kept of a compile that has left no entry, for the next process that has the same miss.

unsaved   The entry could not be saved. Nobody need wait for it, and a frozen job can name the line.
given-up  Dynamo has given up on the frame, and the guards that led up to that could not be saved. A frozen
          job lets Dynamo look again, and fails only if it then compiles something.
"""

import contextlib
from typing import Literal

from tripguard._dynamo.saving import archives
from tripguard._dynamo.saving.folder import Folder, kind_of

What = Literal["unsaved", "given-up"]
_made_here: set[tuple[str, str]] = set()


class Remarks:
    """Of one function under one key. A remark that is out of date costs time, and never a wrong result."""

    def __init__(self, folder: Folder, branch: str) -> None:
        self._folder, self._branch = folder, branch

    def _local(self) -> list[str]:
        return [it for it in self._folder.children(self._branch) if kind_of(it) == "remark"]

    def _name(self, what: What) -> str:
        return archives.named_for(f"{self._branch}/{what}", self._folder.key)

    def add(self, what: What, text: str = "") -> None:
        _made_here.add((str(self._folder), self._branch))
        with contextlib.suppress(OSError):  # saving an entry will warn of it
            self._folder.write(self._name(what), archives.Archive({"text": text}, {}))

    def find(self, what: What) -> str | None:
        """The file of another key may do as well: a private folder is trusted without one."""
        for name in (*(it for it in self._local() if what in it), self._name(what)):
            with contextlib.suppress(OSError, archives.DamagedError, KeyError):
                return str(self._folder.read(name).manifest["text"])
        return None

    def expect_no_entry(self) -> bool:
        return bool(self._local())

    def withdraw(self) -> None:
        """An entry has been saved. Unless this process has seen both outcomes, the cause has gone."""
        if (str(self._folder), self._branch) not in _made_here:
            for name in self._local():
                self._folder.remove(name)
