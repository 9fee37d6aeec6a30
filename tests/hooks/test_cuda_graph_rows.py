"""What can be shown of the guards on CUDA graphs without a GPU. `tests/null_gpu` has the rest."""

import pytest

torch = pytest.importorskip("torch")

import tripguard
from integration.harness import python
from tripguard import _core, _plugin


def test_a_plain_enable_loads_none_of_it():
    program = "import sys, tripguard; tripguard.enable(); print(*sys.modules)"
    assert not {"tripguard._graphs", "tripguard._dynamo.hooks.captures"} & set(python("-c", program).split())


def test_a_recording_sees_what_runs_and_keeps_none_of_it(stock):
    tripguard.enable(cuda_graphs=True)
    assert _plugin.attachment().why_off("captured_graphs") is None
    used, idle, x = torch.nn.Linear(2, 3), torch.nn.Linear(2, 3), torch.ones(5, 2)
    recording = _core.Recording(True, False)
    with torch.no_grad():
        used(x) + torch.zeros_like(idle.bias)
    recording.stop()
    idle(x)
    old = [it[:3] for it in recording.used_outside([]) if not it[5]]
    assert {it[1] for it in old} == {it.data_ptr() for it in (x, used.weight, used.bias)}
    assert dict(recording.modules()) == {used: 3, idle: 1}
    storages = _core.Storages(old)
    assert storages.holds()
    del used
    assert not storages.holds() and len(recording.modules()) == 1


def test_an_unknown_pytorch_is_declined(stock, monkeypatch):
    from tripguard._graphs import probing

    replay = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(probing, "obstacle", probing.obstacle.__wrapped__)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", lambda self, how: None)
    with pytest.warns(
        tripguard.TripguardWarning, match=r"cannot guard CUDA graphs.*capture_end takes \(self, how\)"
    ):
        tripguard.enable(cuda_graphs=True)
    assert torch.cuda.CUDAGraph.replay is replay
