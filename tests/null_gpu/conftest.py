import pytest

pytest.importorskip("torch")

from .stand_in import NullGpu, is_loaded, obstacle

# The null GPU must be there before PyTorch is, so `test_inside.py` runs these in another process.
collect_ignore = [] if is_loaded() else ["inside"]


@pytest.fixture(scope="session")
def gpu(tmp_path_factory):
    if reason := obstacle():
        pytest.skip(f"the null GPU {reason}")
    return NullGpu(tmp_path_factory.mktemp("null_gpu"))
