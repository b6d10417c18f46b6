import pytest
import torch

from npufuse.capture.queue import queue
from npufuse.torch_private import mode_count


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    yield
    assert (queue.buffers, queue.calls, mode_count()) == ({}, {}, 0)
    assert not queue.lock._is_owned()
    assert "tolist" not in vars(torch.Tensor)
