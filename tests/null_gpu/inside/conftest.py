import pytest
import torch

import tripguard


@pytest.fixture(autouse=True)
def plainly_enabled(stock, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "enabled", False)  # the null GPU has none
    tripguard.enable()
