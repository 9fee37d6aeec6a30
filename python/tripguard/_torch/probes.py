"""Makes and examines probe tensors in a way that the program's settings cannot reach."""

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

Result = TypeVar("Result")

zeros = functools.partial(torch.zeros, dtype=torch.float32, device="cpu")
"""The default dtype and tensor type hold in every thread. A probe on the GPU would initialise CUDA."""


def run(probe: Callable[[], Result]) -> Result:
    """Call `probe` in a new thread, where no fake mode, default device or inference mode is active."""
    outcome: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def work() -> None:
        try:
            outcome.set_result(probe())
        except BaseException as error:
            outcome.set_exception(error)

    # An executor would refuse work once the main thread has ended, while a server's threads go on.
    (thread := threading.Thread(target=work, name="tripguard-probe")).start()
    thread.join()
    return outcome.result()
