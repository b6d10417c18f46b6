import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """Idle OpenMP threads spin, which slows the compilers and emulators that these tests wait for."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
