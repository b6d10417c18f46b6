import zlib

import pytest
import torch
from hazards import harness

from npufuse.frontend.mode.queue import queue
from npufuse.torch_private import mode_count

COMPILED_LIMITS = "double backward", "the_edge_of_inference_mode"


def pytest_generate_tests(metafunc):
    if not metafunc.definition.get_closest_marker("once"):
        ways = ["min_numel=0", "defaults"]
        if getattr(metafunc.function, "may_compile", False):  # Tracing is slow, so CI takes one program in eight.
            is_sampled = zlib.crc32(metafunc.function.__name__.encode()) % 8 == 0
            ways.append(pytest.param("compiled", marks=() if is_sampled else pytest.mark.slow))
        metafunc.parametrize("way", ways, indirect=True)


@pytest.fixture(autouse=True)
def way(request, monkeypatch):
    monkeypatch.setattr(harness, "COMPILES", getattr(request, "param", None) == "compiled")
    if harness.COMPILES and any(name in request.node.name for name in COMPILED_LIMITS):
        request.applymarker(pytest.mark.xfail(reason="See docs/limits.md", strict=True))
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
