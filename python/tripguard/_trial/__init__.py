"""Compares the engine with the guards of a build of PyTorch. `hooks/verdicts.py` starts it as a process."""

import json
import os
import resource
import sys
import tempfile

import tripguard


def first_disagreement() -> str | None:
    from tripguard._trial import calls, guards

    return next(guards.disagreements(), None) or next(calls.disagreements(), None)


def main(wanted_file: str, wanted_release: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a crash is one of the possible answers
    with tempfile.TemporaryDirectory(prefix="tripguard-") as folder:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
        import torch

        from tripguard._dynamo.hooks import survey, verdicts

        if not os.path.samefile(torch.__file__, wanted_file) or survey.release() != int(wanted_release):
            sys.exit(f"a new process finds another PyTorch, in {os.path.dirname(torch.__file__)}")
        tripguard.disable()  # a start-up file may have enabled it
        verdicts.is_on_trial = True
        print(f"\n{verdicts.ANSWER}{json.dumps(first_disagreement())}", flush=True)
    os._exit(0)  # unloading PyTorch takes a while
