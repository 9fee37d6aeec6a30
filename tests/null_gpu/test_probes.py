"""Tripguard's probes leave the GPU alone, whatever the program's defaults are, and work in any thread."""

PROGRAM = """
import threading, warnings
import torch, torch._inductor.compile_fx
import tripguard
from tripguard._dynamo.hooks import features, survey
from tripguard._dynamo.plans import graph_trees

def work():
    threading.main_thread().join()
    warnings.simplefilter("error", tripguard.TripguardWarning)
    tripguard.enable(cuda_graphs=True)
    if features.FEATURES["graph_trees"].is_written_for(survey.release()):
        graph_trees._planner()
    print("CUDA is initialised:", torch.cuda.is_initialized())

torch.set_default_tensor_type(torch.cuda.HalfTensor)
threading.Thread(target=work).start()
"""


def test_after_the_main_thread_with_half_precision_on_the_gpu_by_default(gpu):
    run = gpu.python("-c", PROGRAM, capture_output=True, text=True, timeout=300)
    assert run.stdout == "CUDA is initialised: False\n", run.stderr
