import pytest
import torch
from hazards import harness

from npufuse.frontend.mode.queue import queue
from npufuse.torch_private import mode_count


def pytest_generate_tests(metafunc):
    if not metafunc.definition.get_closest_marker("once"):
        metafunc.parametrize("way", ["min_numel=0", "defaults"], indirect=True)


@pytest.fixture(autouse=True)
def way(request, monkeypatch):
    if getattr(request, "param", None) == "defaults":
        monkeypatch.setattr(harness, "OPTIONS", {})
        for module in (harness, request.module):
            monkeypatch.setattr(module, "SIZE", harness.LARGE_SIZE, raising=False)


@pytest.fixture(autouse=True)
def nothing_is_left_behind():
    yield
    assert (queue.buffers, queue.graph.calls, mode_count()) == ({}, {}, 0)
    assert not queue.lock._is_owned()
    assert "tolist" not in vars(torch.Tensor)
