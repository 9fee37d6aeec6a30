"""Python runs this at start-up in each process of a job, since the command line puts it on PYTHONPATH.

It imports nothing until the program imports Dynamo, or PyTorch if CUDA graphs are to be guarded: the
program may still set up PyTorch's environment, and a process that never compiles pays nothing.
"""

import importlib.util
import os
import sys
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
# Each module, with the function of `worker` to call once it has been imported.
_AWAITED = {"torch._dynamo.eval_frame": "start_at_first_compile"}
if os.environ.get("TRIPGUARD_CUDA_GRAPHS", "") not in ("", "0"):
    _AWAITED["torch"] = "start_at_first_graph"


def _join_job(function: str) -> None:
    # The program may have another working directory, or another sys.path, than the command line had.
    home = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))
    sys.path.append(home)
    try:
        from tripguard._cli import worker
    except ImportError as error:
        print(f"tripguard: {sys.executable} runs without Tripguard: {error}", file=sys.stderr)
    else:
        getattr(worker, function)()
    finally:
        sys.path.reverse()
        sys.path.remove(home)
        sys.path.reverse()


class _Finder:
    is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in _AWAITED or self.is_searching:
            return None
        self.is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_join(module: Any) -> None:
                execute(module)
                if module.__name__ == name:
                    _join_job(_AWAITED[name])

            spec.loader.exec_module = execute_and_join
        return spec


def _run_the_hidden_sitecustomize() -> None:
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    this = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    if "TRIPGUARD_JOB" in os.environ:
        sys.meta_path.insert(0, _Finder())
    _run_the_hidden_sitecustomize()
