import pytest
import torch

import tripguard


@pytest.fixture(autouse=True)
def plainly_enabled(stock, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # the null GPU has none
    tripguard.enable()


@pytest.fixture
def guarded(plainly_enabled):
    """The graphs that a test captures are guarded, and it runs without gradients."""
    tripguard.enable(cuda_graphs=True)
    with torch.no_grad():
        yield
