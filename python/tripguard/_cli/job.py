"""What the command line tells each process of a program, through the environment."""

import dataclasses
import json
import os
import time
from typing import Literal

from tripguard._dynamo.saving import options

_VARIABLE = "TRIPGUARD_JOB"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


@dataclasses.dataclass(frozen=True)
class Job:
    task: Literal["run", "profile", "audit"]
    strict: bool = True
    trace_changes: bool = False
    folder: str = ""
    """Where each process leaves its report."""
    began: float = dataclasses.field(default_factory=time.time)
    cache: str | None = None
    """The folder or the URL of saved entries."""
    read_only: bool = False
    frozen: bool = False
    cuda_graphs: bool = False

    def environment(self) -> dict[str, str]:
        path = os.pathsep.join(filter(None, (_STARTUP, os.environ.get("PYTHONPATH"))))
        cache = {"TRIPGUARD_CACHE": options.absolute(self.cache)} if self.cache else {}
        cache |= {"TRIPGUARD_CACHE_READ_ONLY": "1"} if self.read_only else {}
        cache |= {"TRIPGUARD_CACHE_FROZEN": "1"} if self.frozen else {}
        graphs = {"TRIPGUARD_CUDA_GRAPHS": "1"} if self.cuda_graphs else {}
        job = json.dumps(dataclasses.asdict(self))
        return {**os.environ, **cache, **graphs, "PYTHONPATH": path, _VARIABLE: job}

    @classmethod
    def of_this_process(cls) -> "Job":
        return cls(**json.loads(os.environ.get(_VARIABLE, '{"task": "run"}')))


def rank_from_environment() -> int | None:
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None
